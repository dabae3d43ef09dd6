"""The package as users get it, installed outside the checkout."""

import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.projects import ROOT, python, run

PROGRAM = """
import sys
from pathlib import Path

import durable

assert Path(durable.__file__).is_relative_to(sys.prefix), durable.__file__
app = durable.Durable()

@app.task
def greet(ctx, name):
    return ctx.step("greet", "hello, {}".format, name)

handle = app.invoke(greet, "world")
durable.Worker(app).drain()
print(handle.result(timeout=0))
"""


def built_wheel(folder):
    python("-m", "hatchling", "build", "--target=wheel", "--directory", folder / "dist", cwd=ROOT)
    [wheel] = (folder / "dist").glob("*.whl")
    return wheel


def git_url(folder):
    """Of the last commit."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_migrates_and_runs_a_workflow(source, tmp_path, empty_url):
    environment = tmp_path / "venv"
    venv.create(environment)
    programs = environment / "bin"
    [packages] = environment.glob("lib/python*/site-packages")
    # The dependencies are this environment's, so the test needs no network. A path line does not
    # process that folder's own .pth files, so the checkout stays out of sight.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = ("install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(programs / "python", "-m", "pip", *install, "--no-compile", source(tmp_path), cwd=tmp_path)

    there = {"cwd": tmp_path, "DURABLE_DATABASE_URL": empty_url}
    run(programs / "durable", "migrate", **there)
    assert run(programs / "python", "-c", PROGRAM, **there) == "hello, world\n"

    assert not (packages / "alembic").exists()  # which would shadow the real one
    assets = [p for p in Path(ROOT, "durable").rglob("*") if p.suffix in (".html", ".css", ".js")]
    if source is built_wheel:
        assert all((packages / path.relative_to(ROOT)).is_file() for path in assets)
