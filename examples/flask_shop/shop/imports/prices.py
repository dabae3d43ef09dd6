"""Reads a price in dollars, as people type it and spreadsheets format it."""

import re
from decimal import Decimal

DOLLARS = re.compile(r"^(US ?\$|USD|\$) *| *(US ?\$|USD|\$)$", re.IGNORECASE)
OTHER_CURRENCY = re.compile(r"[€£¥₹]|[A-Z]\$|^[A-Z]{3} ?\d|\d ?(zł|Kč|kr|[A-Z]{3})$")
SCIENTIFIC = re.compile(r"\d([.,]\d+)?E[+-]?\d\d?", re.IGNORECASE)
AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# The decimal mark differs from the mark between thousands.
PLAIN = re.compile(
    r"(?=.*\d)(?P<whole>\d*|[1-9]\d{0,2}(?P<mark>[.,'\u2019\s])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?:(?P<fraction>\d*)|-))?"
)


def cents(price: str) -> int:
    amount = round(dollars(price) * 100, 6)  # a formula may leave 4.4999999999999991
    if amount % 1:
        raise ValueError(f'the price "{price}" has a fraction of a cent. Give two decimals')
    if not amount:  # as a formula gives for a blank cell
        raise ValueError(f'the price "{price}" must be more than zero')
    return int(amount)


def dollars(price: str) -> Decimal:
    number = DOLLARS.sub("", price)
    if AMBIGUOUS.fullmatch(number):
        raise ValueError(
            f'the mark in "{price}" may be for thousands or decimals. Give two decimals'
        )
    if SCIENTIFIC.fullmatch(number):
        amount = Decimal(number.replace(",", "."))
        if amount.as_tuple().exponent > -2:  # 12.99 is saved as 1.30E+01
            raise ValueError(f'the price "{price}" may have been rounded. Format it as a number')
    elif found := PLAIN.fullmatch(number):
        amount = Decimal(re.sub(r"\D", "", found["whole"]) + "." + (found["fraction"] or ""))
    elif OTHER_CURRENCY.search(number):
        raise ValueError(f'the price "{price}" must be in US dollars')
    else:
        raise ValueError(f'"{price}" is not a price. Write it like 1234.50 or 1234,50')
    if amount >= 10_000_000:
        raise ValueError(f'the price "{price}" must be under ten million')
    return amount
