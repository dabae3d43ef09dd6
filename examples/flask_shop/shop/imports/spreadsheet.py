"""Reads a price list as spreadsheets save it, and names each row that it would have to guess."""

import codecs
import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from shop.imports.prices import cents

COLUMNS = ("sku", "name", "price")
ENCODINGS = {
    "utf-8-sig": "UTF-8",
    "utf-16": "UTF-16",
    "cp1252": "Windows, Western",
    "cp1250": "Windows, Central European",
}
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how .xlsx, .ods and .xls files begin


class BadFile(Exception):
    pass


def read_listings(data: bytes, encoding: str = "utf-8-sig") -> tuple[list[dict], list[str]]:
    """The good rows, and what is wrong with each of the others."""
    text = decode(data, encoding)
    header, listings, problems, rows_of_sku = None, {}, {}, defaultdict(list)
    for number, cells in split(text, find_delimiter(text)):
        if is_header(cells):  # a second table may have its columns in another order
            header = column_names(cells)
        elif header and any(cells):
            rows_of_sku[dict(zip(header, cells, strict=False)).get("sku")].append(number)
            try:
                listings[number] = read_row(header, cells)
            except ValueError as error:
                problems[number] = str(error)
    if not rows_of_sku:
        raise BadFile("The file has no rows below its header.")

    good = []
    for sku, numbers in rows_of_sku.items():
        first, last = numbers[0], numbers[-1]
        if first in listings and all(listings.get(each) == listings[first] for each in numbers):
            good.append(listings[first])
            continue
        for number in numbers:  # we cannot tell which of them the seller meant
            other = last if number == first else first
            problems.setdefault(number, f'sku "{sku}" is in row {other} too. Keep one of them')
    return good, [f"Row {number}: {problems[number]}." for number in sorted(problems)]


def decode(data: bytes, encoding: str) -> str:
    if data.startswith(WORKBOOKS):
        raise BadFile('The file is a workbook or a zip archive. Save its sheet as "CSV UTF-8".')
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Excel's "Unicode Text"
        encoding = "utf-16"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        row = len(error.object[: error.start + 1].splitlines())
        raise BadFile(
            f'Row {row} is not in the encoding "{ENCODINGS[encoding]}". '
            'Choose the one that the file was saved in, or save it as "CSV UTF-8".'
        ) from None


def find_delimiter(text: str) -> str:
    """The right one splits an early line into the columns' names."""
    for line in text[:20_000].splitlines():
        for delimiter in ",;\t|":
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return delimiter
    raise BadFile("The file must be CSV, with a header that names sku, name and price once each.")


def split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    read = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    lines = io.StringIO(text, newline="").readlines()
    reader, number, start = read(lines), 1, 0
    try:
        for row in reader:
            if reader.line_num > start + 1:  # an open quotation mark swallows the rows below it
                next(read(lines[start : reader.line_num], strict=True))
            yield number, [re.sub("[\t\N{NO-BREAK SPACE}]", " ", cell).strip() for cell in row]
            number, start = number + 1, reader.line_num
    except csv.Error:
        raise BadFile(f"Row {number}: a quotation mark is opened, and not closed.") from None


def column_names(cells: list[str]) -> list[str]:
    return [cell.lower().removesuffix("($)").removesuffix("(usd)").strip() for cell in cells]


def is_header(cells: list[str]) -> bool:
    names = column_names(cells)
    return all(names.count(column) == 1 for column in COLUMNS)


def read_row(header: list[str], cells: list[str]) -> dict:
    row = dict(zip(header, cells, strict=False))
    # An unquoted 4,50 spills into the next cell, and must not be taken for 4.
    extra = cells[len(header) :]
    if any(extra) or (extra and header[-1] not in COLUMNS):
        raise ValueError("it has more cells than the header. Put quotes round a cell with a comma")
    for column in COLUMNS:
        if not row.get(column):
            raise ValueError(f"the {column} is missing")
        if len(row[column]) > 200 or re.search(r"[\0-\x1f]", row[column]):
            raise ValueError(
                f"the {column} must be one line of plain text, of up to 200 characters"
            )
    if re.fullmatch(r"\d[.,]\d+E\+\d+", row["sku"]):
        raise ValueError(f'a spreadsheet has rounded the sku to "{row["sku"]}". Format it as text')
    return {"sku": row["sku"], "name": row["name"], "cents": cents(row["price"])}
