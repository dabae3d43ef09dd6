"""Values as people type them on a command line."""

import json
import sys
from typing import Any

import click

from durable.cli import parameters
from durable.values import typed

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


def count(text: str) -> int:
    digits = text.strip().replace(",", "").replace("_", "")
    if not digits.isdecimal() or not 0 < int(digits) < 2**31:
        raise ValueError(f"{text!r} is not a whole number from 1 to {2**31 - 1:,}")
    return int(digits)


def payload(text: str) -> Any:
    """JSON, or `-` for JSON on standard input. It is UTF-8, whatever the locale says."""
    try:
        if text == "-":
            given = sys.stdin.buffer.read()
            return typed.payload(given.decode(json.detect_encoding(given)))
        return typed.payload(text.encode(errors="surrogateescape").decode())
    except ValueError as error:
        why = f"it is not JSON ({error})" if isinstance(error, UnicodeError) else error
        raise ValueError(
            f"""{why}: write it like '{{"order": 7}}', and a string like '"text"'"""
        ) from None


def field(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ValueError(f"{text!r} is not KEY=VALUE: write it like order=1042")
    return key.strip(), value.strip()


def listed(values: tuple[str, ...]) -> list[str]:
    """The values of an option that may be repeated, or separated by commas."""
    return [part.strip() for value in values for part in value.split(",")]


payload_argument = click.argument("payload", required=False, type=parameters.payload)
