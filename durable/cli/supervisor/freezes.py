"""Finding out from outside which run has frozen a worker, and where."""

import re
import traceback
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_THREAD = re.compile(r"(?:Current t|T)hread (0x[0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PAUSES = re.compile(r"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)
_RESTLESS = 10  # pauses between two samples


class TimedRun(NamedTuple):
    ident: int  # its thread, to Python
    native_id: int  # and to the kernel
    task: str
    deadline: float
    timeout: str
    claims: list[tuple[str, int]]
    shares_its_thread: bool = False  # with all else that is on the event loop


class Usage(NamedTuple):
    cpu: int
    pauses: int


Sample = dict[int, Usage]


def sample(pid: int) -> Sample:
    """What each thread has used so far. Only Linux tells."""
    found = {}
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):  # it has just ended
            fields = (thread / "stat").read_bytes().rpartition(b")")[2].split()
            pauses = _PAUSES.findall((thread / "status").read_text(errors="replace"))
            found[int(thread.name)] = Usage(sum(map(int, fields[11:13])), sum(map(int, pauses)))
    return found


def suspects(
    runs: Collection[TimedRun], before: Sample, after: Sample
) -> tuple[list[TimedRun], bool]:
    """The runs that may hold the GIL, and whether they have been seen at work.

    A thread that wants the GIL wakes every few milliseconds to ask. The one that holds it never
    pauses, and usually computes.
    """
    used = {
        thread: Usage(usage.cpu - before[thread].cpu, usage.pauses - before[thread].pauses)
        for thread, usage in after.items()
        if thread in before
    }
    waiting = {thread for thread, usage in used.items() if usage.pauses >= _RESTLESS}
    if busy := {thread for thread, usage in used.items() if usage.cpu > 1} - waiting:
        return [run for run in runs if run.native_id in busy], True
    return [run for run in runs if run.native_id not in waiting], False


def stack_of(ident: int, dump: list[str]) -> str:
    """One thread's part of what faulthandler wrote, in the form of a traceback."""
    frames: list[traceback.FrameSummary] = []
    is_wanted = False
    for line in dump:
        if thread := _THREAD.match(line):
            is_wanted = int(thread[1], 16) == ident
        elif is_wanted and (frame := _FRAME.match(line)):
            frames.append(traceback.FrameSummary(frame[1], int(frame[2]), frame[3]))
    return "".join(traceback.format_list(frames[::-1])).rstrip()
