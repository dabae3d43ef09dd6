"""Writes the types of an async handler's keyed calls, from those of a plain handler's.

Run it after changing a signature or a docstring in `durable/runtime/replay/context/`.
"""

import ast
import copy
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "durable/runtime/replay/context"
STUB = FOLDER / "awaited.pyi"

HEAD = """# Written by scripts/async_stub.py. Do not edit.
from collections.abc import AsyncIterable
from sqlalchemy.ext.asyncio import AsyncSession
from durable.runtime.replay.context.async_base import AsyncBaseContext
from durable.runtime.replay.keyed_call import KeyedCall
"""
CLASS = """
def awaited(plain: Any, name: str | None = None) -> Callable[..., KeyedCall]: ...
class AwaitedCalls(AsyncBaseContext): ...
"""


def stub() -> str:
    imports, variables, calls = [], {}, []
    for name in ("steps", "waits", "children"):
        for node in ast.parse((FOLDER / f"{name}.py").read_text()).body:
            if isinstance(node, ast.ImportFrom):
                imports.append(node)
            elif isinstance(node, ast.Assign):
                variables[ast.unparse(node)] = node
            elif isinstance(node, ast.ClassDef):
                calls += calls_of(node)
    function, awaited_calls = ast.parse(CLASS).body
    awaited_calls.body = calls
    module = ast.Module([*imports, *variables.values(), function, awaited_calls], [])
    text = HEAD + ast.unparse(ast.fix_missing_locations(module))
    return ruff(ruff(text, "check", "--fix-only", "--select=F401,F811,I"), "format")


def calls_of(plain: ast.ClassDef) -> Iterator[ast.stmt]:
    methods = [each for each in plain.body if isinstance(each, ast.FunctionDef)]
    for name in dict.fromkeys(each.name for each in methods if not each.name.startswith("_")):
        *overloads, body = (each for each in methods if each.name == name)
        forms = [with_async_session(body), body] if name == "transaction" else overloads or [body]
        for nth, form in enumerate(map(copy.copy, forms)):
            form.decorator_list = [ast.Name("overload")] if len(forms) > 1 else []
            form.body = [ast.Expr(ast.Constant(...))] if nth else body.body[:1]  # its docstring
            yield awaited(form)


def with_async_session(plain: ast.FunctionDef) -> ast.FunctionDef:
    text = ast.unparse(plain)
    fn = "Callable[[AsyncSession, *Args], Coroutine[Any, Any, R]]"
    return ast.parse(text.replace("Callable[[Session, *Args], R]", fn)).body[0]


def awaited(method: ast.FunctionDef) -> ast.stmt:
    if (returns := ast.unparse(method.returns)).startswith("Iterator["):
        method.returns = ast.Name(returns.replace("Iterator", "AsyncIterable", 1))
        return method
    return ast.AsyncFunctionDef(**{name: getattr(method, name) for name in method._fields})


def ruff(text: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", STUB]
    return subprocess.check_output(command, input=text, text=True, cwd=ROOT)


if __name__ == "__main__":
    STUB.write_text(stub())
