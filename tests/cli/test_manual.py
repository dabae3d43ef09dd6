import re
import shlex
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "command-line.md"
VARYING = r"[0-9a-f-]{36}|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|\b(\d+[dhms])+\b"


def gist(text):
    return re.sub(VARYING, "...", text).split()


@pytest.mark.slow
def test_the_walk_through_prints_what_the_manual_shows(cli, project):
    page = PAGE.read_text()
    [source] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    project("shop", source)
    transcript = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    exchanges = transcript.split("$ durable ")[1:]
    assert exchanges
    for exchange in exchanges:
        command, _, shown = exchange.partition("\n")
        assert gist(cli(*shlex.split(command)).stdout) == gist(shown), command
