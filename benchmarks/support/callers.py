"""Callers who each make a call and wait for its answer, again and again."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil

WARM_UP = 1.5  # seconds


class Served(NamedTuple):
    rate: float  # answers a second
    cpu_ms: dict[str, float]  # for each answer


def _cpu_seconds(process: psutil.Process, *, with_children: bool) -> float:
    total = 0.0
    for each in (process, *(process.children(recursive=True) if with_children else ())):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[: 4 if with_children else 2])
    return total


class Crowd:
    """A call is given its caller's number. `others` are the process ids whose CPU time counts."""

    def __init__(self, callers: int, seconds: float, others: dict[str, int]) -> None:
        self._seconds, self._answers, self._is_over = seconds, [0] * callers, threading.Event()
        self._others = {name: psutil.Process(pid) for name, pid in others.items()}

    def on_threads(self, call: Callable[[int], object]) -> Served:
        def keep_calling(number: int) -> None:
            while not self._is_over.is_set():
                call(number)
                self._answers[number] += 1

        with ThreadPoolExecutor(len(self._answers)) as threads:
            callers = threads.map(keep_calling, range(len(self._answers)))
            served = self._watch()
            list(callers)  # for their errors
        return served

    async def on_the_loop(self, call: Callable[[int], Awaitable[object]]) -> Served:
        async def keep_calling(number: int) -> None:
            while not self._is_over.is_set():
                await call(number)
                self._answers[number] += 1

        async with asyncio.TaskGroup() as group:
            for number in range(len(self._answers)):
                group.create_task(keep_calling(number))
            return await asyncio.to_thread(self._watch)

    def _watch(self) -> Served:
        try:
            time.sleep(WARM_UP)
            began, answers, cpu = time.monotonic(), sum(self._answers), self._cpu()
            time.sleep(self._seconds)
            count, took = sum(self._answers) - answers, time.monotonic() - began
            spent = {name: 1000 * (now - cpu[name]) / count for name, now in self._cpu().items()}
            return Served(count / took, spent)
        finally:
            self._is_over.set()

    def _cpu(self) -> dict[str, float]:
        return {"callers": time.process_time()} | {
            name: _cpu_seconds(it, with_children=True) for name, it in self._others.items()
        }
