"""Values as people type them on a command line."""

import json
import math
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import click

from durable.cli import parameters
from durable.values.durations import duration

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


def count(text: str) -> int:
    digits = text.strip().replace(",", "").replace("_", "")
    if not digits.isdecimal() or not 0 < int(digits) < 2**31:
        raise ValueError(f"{text!r} is not a whole number from 1 to {2**31 - 1:,}")
    return int(digits)


def length(text: str) -> timedelta:
    try:
        return duration(text, "duration")
    except ValueError:
        raise ValueError(
            f"{text!r} is not a duration: give it a unit, like 30s, 1h30m or 2d"
        ) from None


def moment(text: str) -> datetime:
    """A date or time with no offset is in UTC, like every time that the commands print."""
    cleaned = " ".join(text.upper().removesuffix("UTC").replace("/", "-").split())
    try:
        parsed = datetime.fromisoformat(cleaned)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time: write the year first, like 2027-03-01 or '2027-03-01 14:30'"
        ) from None


def moment_or_age(text: str) -> datetime | timedelta:
    try:
        return length(text.lower().removesuffix("ago"))
    except ValueError:
        try:
            return moment(text.strip())
        except ValueError as error:
            raise ValueError(f"{error}, or an age like 2h") from None


def payload(text: str) -> Any:
    """JSON, or `-` for JSON on standard input. It is UTF-8, whatever the locale says."""
    from durable.values.codec import RawJson
    from durable.values.encoding.tagged import TAG

    try:
        if text == "-":
            typed = sys.stdin.buffer.read()
            text = typed.decode(json.detect_encoding(typed))
        else:
            text = text.encode(errors="surrogateescape").decode()
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
        # Only the task knows whether a number is a float or a Decimal, so it travels as typed.
        if value is not None and TAG not in json.dumps(value):
            return RawJson(text.strip())
        return json.loads(text, parse_float=_exact)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is not JSON ({error}): "
            """write it like '{"order": 7}', and a string like '"text"'"""
        ) from None


def _exact(text: str) -> float | Decimal:
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def field(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ValueError(f"{text!r} is not KEY=VALUE: write it like order=1042")
    return key.strip(), value.strip()


def listed(values: tuple[str, ...]) -> list[str]:
    """The values of an option that may be repeated, or separated by commas."""
    return [part.strip() for value in values for part in value.split(",")]


payload_argument = click.argument("payload", required=False, type=parameters.payload)
