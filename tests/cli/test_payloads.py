"""A payload reaches its task as it was typed."""

import os
import re
import subprocess
import sys
from decimal import Decimal

import pytest

EXACT = "1.123456789012345678"


@pytest.mark.parametrize(
    ("annotation", "typed", "expected"),
    [
        (Decimal, EXACT, Decimal(EXACT)),
        (dict[str, list[Decimal]], '{"😀": [19.90]}', {"😀": [Decimal("19.90")]}),
        (float, "19.90", 19.9),
        (object, "[19.90, 1e2]", [19.9, 100.0]),
        (dict, '{"$durable": "tuple", "value": [1.5]}', {"$durable": "tuple", "value": [1.5]}),
    ],
)
def test_a_number_is_read_by_the_tasks_annotation(app, cli, drain, annotation, typed, expected):
    @app.task
    def pay(ctx, amount: annotation):
        return amount

    execution = cli("invoke", "pay", typed).stdout.strip()
    drain()

    assert repr(app.wait_for_result(execution, timeout=0)) == repr(expected)


def test_a_number_stays_exact_when_the_app_checks_it_at_once(app, cli, project):
    project(
        "till",
        """
        import decimal, durable
        app = durable.Durable()
        @app.task
        def pay(ctx, amount: decimal.Decimal): ...
        """,
    )

    execution = cli("invoke", "--app", "till", "pay", EXACT).stdout.strip()

    assert app.get_execution(execution).payload == EXACT


@pytest.mark.parametrize("with_the_app", [(), ("--app", "till")])
def test_arguments_are_given_and_shown_by_name(app, cli, project, drain, with_the_app):
    @app.task
    def pay(order: int, amount: Decimal):
        return order, amount

    project(
        "till",
        """
        import decimal, durable
        app = durable.Durable()
        @app.task
        def pay(order: int, amount: decimal.Decimal): ...
        """,
    )
    invoke = ("invoke", *with_the_app, "pay")
    execution = cli(*invoke, "--arguments", f'{{"amount": {EXACT}, "order": 7}}').stdout.strip()
    assert "by their names" in cli(*invoke, "--arguments", "[7]", code=2).stderr
    assert "contradict" in cli(*invoke, "7", "--arguments", "{}", code=2).stderr
    drain()

    assert app.wait_for_result(execution, timeout=0) == (7, Decimal(EXACT))
    assert re.search(r'arguments +\{.*"order": 7', cli("show", execution).stdout)


@pytest.mark.parametrize("argument", ["-", '"Köln €"'])
@pytest.mark.slow
def test_text_is_utf8_whatever_the_locale(app, url, argument):
    plain_c = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output(
        [sys.executable, "-m", "durable", "invoke", "greet", argument.encode()],
        input='"Köln €"'.encode(),
        env=os.environ | plain_c | {"DURABLE_DATABASE_URL": url},
    )

    assert app.get_execution(printed.decode().strip()).payload == "Köln €"


def test_a_key_that_is_typed_twice_is_refused(app, cli):
    refused = cli("invoke", "purge", '[{"dry_run": true, "dry_run": false}]', code=2)

    assert "'dry_run' twice" in refused.stderr
    assert app.list_executions() == []
