"""mypy and pyright reject each line that is marked as wrong, and no other."""

import os
import re
import runpy
import subprocess
import sys

import pytest

TYPED_PROGRAM = """
from dataclasses import dataclass
from typing import Any, assert_type
from durable import BatchContext, Call, Context, Durable, EntityContext, Handle, Invocation
app = Durable()

@app.task(queue="q")
def double(ctx: Context, n: int) -> int:
    return ctx.step("a", abs, n) + ctx.invoke_and_wait("b", double, n)

number: int = app.invoke(double, 1).result()
app.invoke(double, "one")  # wrong
text: str = app.invoke(double, 1).result()  # wrong

@dataclass
class Cart:
    items: int = 0

carts = app.entity("cart", Cart)

@carts.task(queue="q")
def add(ctx: EntityContext[Cart], n: int) -> int:
    ctx.state.items += n
    ctx.state.items = "many"  # wrong
    ctx.state.itmes  # wrong
    ctx.state = 3  # wrong
    ctx.state = None
    return n

@carts.task  # wrong
def of_another_entity(ctx: EntityContext[str]) -> None: ...

cart: Cart | None = app.get_state(carts, 7)
app.get_state(carts, 7).items  # wrong
number = app.invoke(add, 1, entity_id=7).result()
app.invoke(add, "one", entity_id=7)  # wrong

def length(text: str) -> int:
    return len(text)

async def fetch(n: int) -> int:
    text = await app.invoke(double, n).aresult()
    return len(text)  # wrong

@app.task
def side_by_side(ctx: Context) -> None:
    named = ctx.parallel("a", {"x": Call(length, "x", timeout="1s"), "y": Call(fetch, 1)})
    listed = ctx.parallel("b", [lambda: 1, lambda: length("x")])
    named["x"] + listed[0] + ctx.map("c", double, [1], concurrency=5)[0]
    ctx.parallel("mixed", {"x": Call(length, "x"), "y": lambda: 1})["x"] + 1
    ctx.parallel("mixed too", [Call(length, "x"), lambda: 1])[0] + 1
    named["x"].upper()  # wrong
    listed[0].upper()  # wrong
    Call(length, 1)  # wrong
    ctx.parallel("d", [Call(length, "x")], return_exceptions=True)[0] + 1  # wrong
    ctx.map("e", double, ["one"])  # wrong
    ctx.map("f", double, [1])[0].upper()  # wrong
    ctx.map("g", double, [1], return_exceptions=True)[0] + 1  # wrong
    for handle, result in ctx.as_completed("h", ctx.invoke_many("i", double, [1])):
        print(handle.id, result + 1)
        result.upper()  # wrong

@app.task
def send(order_id: int, address: str, extras: dict[str, Any] | None = None) -> str:
    return address

@app.task(queue="q")
def ship(ctx: Context, order_id: int, *, express: bool = False) -> int:
    return order_id

@app.task
def triple(n: int) -> int:
    return n * 3

@app.task
def untyped(order_id, address): ...  # type: ignore[no-untyped-def]

@carts.task
def touch(n: int, why: str) -> int:
    return n

@app.batch_task(size=5)
def index(ctx: BatchContext, ids: list[int]) -> None: ...

assert_type(send.invoke(7, "a"), Handle[str])
assert_type(send.invoke(address="a", order_id=7, extras={}).result(), str)
assert_type(send(7, "a"), str)
assert_type(ship.invoke(7, express=True), Handle[int])
assert_type(app.invoke(send.bind(7, "a"), delay="1h"), Handle[str])
assert_type(app.invoke(send, arguments={"order_id": 7, "address": "a"}), Handle[str])
assert_type(app.invoke(triple, 1), Handle[int])
assert_type(app.invoke(side_by_side), Handle[None])
assert_type(app.invoke(add.bind(n=1), entity_id=7), Handle[int])
assert_type(app.invoke(touch.bind(1, "why"), entity_id=7), Handle[int])
assert_type(app.invoke_many([send.bind(7, "a")]), list[Handle[str]])
assert_type(app.invoke_many(send, [Invocation(send.bind(7, "a"), priority=1)]), list[Handle[str]])
app.schedule("daily", send.bind(7, "a"), cron="0 9 * * *")
app.invoke("send", arguments={"order_id": 7})
untyped.invoke(7, "a")
index.invoke(1)
index.invoke([1])  # wrong
send.invoke("seven", "a")  # wrong
send.invoke(7)  # wrong
send.bind(7, adress="a")  # wrong
send(7)  # wrong
ship.invoke(7, True)  # wrong
ship.invoke()  # wrong
ship(7)  # wrong
add.bind("one")  # wrong
app.invoke(send, 7)  # wrong
app.invoke(triple)  # wrong
app.invoke(triple, "one")  # wrong
app.invoke(send.bind(7, "a"), 8)  # wrong
send.invoke(7, "a").result() + 1  # wrong

@app.task
def parent(ctx: Context) -> None:
    assert_type(ship(ctx, 7), int)
    assert_type(ctx.step("a", send, 7, "a"), str)
    assert_type(ctx.invoke("b", ship.bind(7)), Handle[int])
    assert_type(ctx.invoke_and_wait("c", send.bind(7, "a"), timeout="1m"), str)
    assert_type(ctx.invoke_many("d", [ship.bind(7)]), list[Handle[int]])
    assert_type(ctx.map("e", send, [send.bind(7, "a")]), list[str])
    assert_type(ctx.map("f", [send.bind(7, "a")], return_exceptions=True), list[str | Exception])
    ctx.invoke_and_wait("g", ship.bind("seven"))  # wrong
    ctx.map("h", send, [7])  # wrong

import asyncio
from collections.abc import Coroutine
from datetime import datetime
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from durable import AsyncBatchContext, AsyncContext, AsyncEntityContext

@app.task
async def read(ctx: AsyncContext, url: str) -> int:
    return len(url)

@app.task(queue="q")
async def post(body: dict[str, Any], *, urgent: bool = False) -> str:
    return ""

@app.task
async def tick(ctx: AsyncContext) -> bool:
    return True

@carts.task
async def fill(ctx: AsyncEntityContext[Cart], n: int) -> int:
    ctx.state.items = "many"  # wrong
    return await ctx.step("a", length, "x")

@carts.task(queue="q")
async def empty(ctx: AsyncEntityContext[Cart]) -> None: ...

@carts.task  # wrong
async def of_yet_another(ctx: AsyncEntityContext[str]) -> None: ...

@app.batch_task(size=5)
async def gathered(ctx: AsyncBatchContext, ids: list[int]) -> None:
    await ctx.sleep("a", "1s")
    await ctx.sleep_until("b", "noon")  # wrong

def save(session: Session, n: int) -> str:
    return ""

async def asave(session: AsyncSession, n: int) -> bytes:
    return b""

assert_type(read.invoke("x"), Handle[int])
assert_type(post.invoke({}, urgent=True), Handle[str])
assert_type(app.invoke(read, "x"), Handle[int])
assert_type(app.invoke(tick), Handle[bool])
assert_type(app.invoke(post.bind({})), Handle[str])
assert_type(app.invoke(post, arguments={"body": {}}), Handle[str])
assert_type(app.invoke(fill, 1, entity_id=7), Handle[int])
assert_type(app.invoke(empty.bind(), entity_id=7), Handle[None])
assert_type(app.invoke_many(read, ["x"]), list[Handle[int]])
gathered.invoke(1)
gathered.invoke([1])  # wrong
read.invoke(1)  # wrong
read.invoke()  # wrong
app.invoke(read, 1)  # wrong
read.invoke("x").result().upper()  # wrong

@app.task
def plain_parent(ctx: Context) -> None:
    assert_type(ctx.invoke_and_wait("a", read, "x"), int)
    assert_type(ctx.step("b", post, {"a": 1}), str)
    read(ctx, "x")  # wrong

@app.task
async def async_parent(ctx: AsyncContext) -> None:
    assert_type(await read.ainvoke("x"), Handle[int])
    assert_type(await send.ainvoke(7, "a"), Handle[str])
    assert_type(await app.ainvoke(read, "x"), Handle[int])
    assert_type(await app.ainvoke_many(read, ["x"]), list[Handle[int]])
    inline: Coroutine[Any, Any, int] = read(ctx, "x")
    assert_type(await ctx.step("a", fetch, 1, compensate=read), int)
    assert_type(await asyncio.create_task(ctx.step("b", length, "x")), int)
    first, second = await asyncio.gather(ctx.now("c"), ctx.transaction("d", save, 1))
    assert_type(first, datetime)
    assert_type(second, str)
    assert_type(await ctx.transaction("e", asave, 1), bytes)
    assert_type(await ctx.invoke("f", read, "x"), Handle[int])
    assert_type(await ctx.invoke_and_wait("g", tick), bool)
    assert_type(await ctx.invoke_and_wait("h", double, 1), int)
    assert_type(await ctx.map("i", read, ["x"]), list[int])
    assert_type(await ctx.map("j", post, [post.bind({})]), list[str])
    assert_type(await ctx.parallel("k", [Call(fetch, 1)]), list[int])
    assert_type(await ctx.wait_for_event("l", "paid", returns=Cart), Cart)
    async for handle, result in ctx.as_completed("m", await ctx.invoke_many("n", read, ["x"])):
        assert_type(result, int)
    await ctx.publish(1)
    await read.ainvoke(1)  # wrong
    await app.ainvoke(read, 1)  # wrong
    await ctx.step("o", fetch, "one")  # wrong
    await ctx.transaction("p", asave, "one")  # wrong
    await ctx.map("r", read, [1])  # wrong
    await ctx.no_such_call("s")  # wrong
    ctx.step("t", length, "x") + 1  # wrong
    ctx.sleep("u", "1s")  # wrong
    list(ctx.as_completed("v", [read.invoke("x")]))  # wrong
"""


@pytest.mark.parametrize(
    "checker",
    [("mypy", "--follow-imports=silent"), ("pyright", "--pythonpath", sys.executable)],
    ids=lambda checker: checker[0],
)
@pytest.mark.slow
@pytest.mark.timeout(400)  # with no cache, mypy reads every library
def test_wrong_arguments_payloads_and_results_are_rejected(pytestconfig, tmp_path, checker):
    (program := tmp_path / "program.py").write_text(TYPED_PROGRAM)
    command = [sys.executable, "-m", *checker, program]
    offline = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it looks for updates
    checked = subprocess.run(
        command, capture_output=True, text=True, cwd=pytestconfig.rootpath, env=offline
    )

    wrong = {n for n, line in enumerate(TYPED_PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    refused = set(map(int, re.findall(r"program.py:(\d+):(?:\d+ -)? error", checked.stdout)))
    assert refused == wrong, checked.stdout + checked.stderr


def test_the_stub_of_the_awaited_calls_is_current(pytestconfig):
    script = runpy.run_path(str(pytestconfig.rootpath / "scripts/async_stub.py"))
    assert script["STUB"].read_text() == script["stub"](), "run scripts/async_stub.py"
