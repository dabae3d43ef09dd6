"""A process meets a type for the first time, often on several threads at once."""

import sys
import threading
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated

import pydantic
import pytest

from durable import PermanentError
from durable.values.codec import PLAIN, codec_for
from durable.values.encoding import lookup
from tests.support.barriers import PATIENCE
from tests.support.projects import ROOT, python


@pydantic.dataclasses.dataclass
class Parcel:
    address: "Address"


@dataclass
class Address:
    town: str


def test_two_threads_read_their_tasks_annotations_side_by_side(app, threads):
    """If they took turns under a lock, two that use each other's types could deadlock."""
    both_are_reading = threading.Barrier(2, timeout=PATIENCE)

    def once_both_are_reading():
        both_are_reading.wait()
        both_are_reading.wait = lambda: None
        return int

    def declare(name):
        scope = {"once_both_are_reading": once_both_are_reading}
        exec("def handler(ctx, number: 'once_both_are_reading()'): ...", scope)
        return app.task(name=name)(scope["handler"])

    handles = threads.map(lambda task: app.invoke(task, "7"), [declare("a"), declare("b")])
    assert [app.get_execution(each.id).payload for each in handles] == [7, 7]


@pytest.mark.parametrize("given", [{"payload": 5}, {"arguments": {"amount": 5}}])
def test_a_dead_letter_validates_nothing_again_though_the_cache_has_missed(app, drain, given):
    never_cached = []
    cents = Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100), never_cached]
    seen = []

    @app.task
    def give_up(ctx, amount: cents):
        seen.append(amount)

    @app.task(dead_letter=give_up)
    def bill(ctx, amount: cents):
        raise PermanentError

    app.invoke(bill, **given)
    drain()

    assert seen == [500]


def test_a_pydantic_dataclass_may_name_a_class_that_comes_after_it():
    """This process only reads it, as a worker does."""
    script = f"""if True:
        from {__name__} import *
        print(codec_for(Parcel).store(Parcel(Address("Bern")), "it").text)
    """
    stored = python("-c", script, cwd=ROOT)
    assert codec_for(Parcel).load(stored).value.address == Address("Bern")


def test_a_class_is_found_while_another_thread_imports_its_module(
    tmp_path, monkeypatch, gate, threads
):
    source = "from dataclasses import dataclass\n@dataclass\nclass Receipt: number: int\n"
    (module := tmp_path / "slow_library.py").write_text(source)
    script = f"from {__name__} import *; from slow_library import *; "
    script += "print(PLAIN.store(Receipt(1), 'it', classes=True).text)"
    stored = python("-c", script, cwd=ROOT, PYTHONPATH=str(tmp_path))
    module.write_text(f"import sys; sys.modules['the_gate'].pass_through()\n{source}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "the_gate", gate)
    monkeypatch.setattr(lookup, "sleep", lambda _: gate.open())
    threads.submit(import_module, "slow_library")
    gate.await_arrival()

    assert repr(PLAIN.load(stored, classes=True).value) == "Receipt(number=1)"


def test_a_module_that_waits_for_a_worker_as_it_is_imported_does_not_hang_it(tmp_path, monkeypatch):
    (tmp_path / "draining_library.py").write_text(
        """if True:
        from concurrent.futures import ThreadPoolExecutor
        from durable.values.encoding.lookup import listed
        found = ThreadPoolExecutor().submit(listed, __name__, "Renamed").result(30)
        """
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(lookup, "_LONGEST_IMPORT", 0.01)
    assert import_module("draining_library").found is None


def test_threads_may_each_import_another_name_first():
    script = """if True:
        import sys, durable
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(len(durable.__all__)) as threads:
            print(len([*threads.map(lambda name: getattr(durable, name), durable.__all__)]))
    """
    assert int(python("-c", script, cwd=ROOT)) > 30
