"""Reads a price list as spreadsheets save it, and refuses what it would have to guess."""

import csv
import io
import json
import re
from collections.abc import Iterator

COLUMNS = ("sku", "name", "price")
ENCODINGS = {"": "Unicode", "cp1252": "Windows, Western", "cp1250": "Windows, Central European"}
# The decimal mark has one or two digits after it, and differs from the mark between thousands.
PRICE = re.compile(
    r"(?P<whole>\d+|[1-9]\d{0,2}(?P<mark>[.,'\s])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<cents>\d\d?))?"
)


class BadFile(Exception):
    pass


def read_listings(data: bytes, encoding: str = "") -> list[dict]:
    header, rows = find_header(decode(data, encoding))
    listings, row_of_sku = [], {}
    for number, cells in rows:
        if not any(cells) or [cell.lower() for cell in cells] == header:
            continue
        try:
            listing = read_row(header, cells)
            if (first := row_of_sku.setdefault(listing["sku"], number)) != number:
                raise ValueError(f'sku "{listing["sku"]}" is in row {first} too. Keep one of them')
        except ValueError as error:
            raise BadFile(f"Row {number}: {error}.") from None
        listings.append(listing)
    if not listings:
        raise BadFile("The file has no rows below its header.")
    return listings


def decode(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding or json.detect_encoding(data))  # UTF-8, -16 or -32
    except UnicodeDecodeError as error:
        row = len(error.object[: error.start + 1].splitlines())
        raise BadFile(
            f"Row {row} is not {ENCODINGS[encoding]} text. "
            'Choose the encoding that the file was saved in, or save it as "CSV UTF-8".'
        ) from None


def find_header(text: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The right delimiter is the one that splits an early row into the columns' names."""
    for delimiter in ",;\t|":
        rows = split(text, delimiter)
        for number, cells in rows:
            header = [cell.lower() for cell in cells]
            if all(header.count(column) == 1 for column in COLUMNS):
                return header, rows
            if number == 20:
                break
    raise BadFile("The file must be CSV, with a header that names sku, name and price once each.")


def split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    number = 0
    try:
        for number, row in enumerate(reader, start=1):
            yield number, [cell.replace("\N{NO-BREAK SPACE}", " ").strip() for cell in row]
    except csv.Error:
        raise BadFile(f"Row {number + 1}: a cell is too long. Close its quotation marks.") from None


def read_row(header: list[str], cells: list[str]) -> dict:
    if len(cells) > len(header):
        raise ValueError("it has more cells than the header. Put quotes round a cell with a comma")
    row = dict(zip(header, cells, strict=False))
    for column in COLUMNS:
        if not row.get(column):
            raise ValueError(f"the {column} is missing")
        if len(row[column]) > 200 or re.search(r"[\0-\x1f]", row[column]):
            raise ValueError(
                f"the {column} must be one line of plain text, of up to 200 characters"
            )
    return {"sku": row["sku"], "name": row["name"], "cents": cents(row["price"])}


def cents(price: str) -> int:
    found = PRICE.fullmatch(price)
    if not found:
        raise ValueError(f'"{price}" is not a price. Write it like 1234.50 or 1234,50')
    if found["mark"] in (".", ",") and not found["cents"]:
        raise ValueError(
            f'the mark in "{price}" may be for thousands or decimals. Give two decimals'
        )
    whole = int(re.sub(r"\D", "", found["whole"]))
    if whole >= 10_000_000:
        raise ValueError(f'the price "{price}" must be under ten million')
    return whole * 100 + int((found["cents"] or "").ljust(2, "0"))
