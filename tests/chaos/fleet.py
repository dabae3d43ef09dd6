"""The workers, and the faults that are done to them and to their network."""

import signal
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tests.chaos import bank
from tests.chaos.servers import listing
from tests.chaos.supervised import SupervisedProcess
from tests.faults.processes import SHOW_STACKS, WorkerProcess
from tests.faults.proxy import Proxy

_SIGNALS = ("sigkill", "sigterm", "sigstop")


@dataclass
class _Post:
    """A place for one worker, with its own way to each server."""

    proxies: list[Proxy]
    log: Path
    is_supervised: bool
    worker: WorkerProcess | SupervisedProcess | None = None
    release: int | None = None
    log_start: int = 0
    spell: threading.Timer | None = None  # ends a freeze or a silence
    expected_exits: set[int] = field(default_factory=set)

    @property
    def is_well(self):
        return not self.expected_exits and not (self.spell and self.spell.is_alive())

    @property
    def has_begun(self):
        """A worker that cannot reach the database as it starts exits, for its supervisor."""
        return b" serves " in self.log.read_bytes()[self.log_start :]

    def stop(self):
        self.expected_exits = {0, -signal.SIGTERM}  # it may have no handler yet
        self.worker.signal(signal.SIGTERM)

    def on_network(self, action, *args):
        for proxy in self.proxies:
            action(proxy, *args)


class Fleet(ExitStack):
    """The last worker runs under `durable worker`, and the others in `Worker.run`."""

    def __init__(self, urls, build, size, logs, lease, **options):
        super().__init__()
        self.release, self.lease = bank.OLD, lease
        self.surprises = []
        self._build, self._options = build, options | {"lease": f"{lease}s", "concurrency": 8}
        self._posts = [
            _Post(
                [self.enter_context(Proxy(url)) for url in urls],
                logs / f"worker-{n}.log",
                n == size,
            )
            for n in range(1, size + 1)
        ]
        self.callback(self._kill_all)
        self.supervise()

    def supervise(self):
        """Replace the workers that have exited, and note any that had no reason to."""
        for post in self._posts:
            if post.worker and (code := post.worker.exit_code) is None:
                continue
            if post.worker and code not in post.expected_exits and post.has_begun:
                self.surprises.append(f"worker {post.worker.pid} exited with status {code}")
            self._start(post)

    def inject(self, fault, random):
        # The same draws whatever state the fleet is in, so that a seed gives one schedule.
        pick, then_cut = random.random(), random.random()
        length = random.uniform(0.3, 2) * self.lease
        exposed = [post for post in self._posts if not (post.is_supervised and fault in _SIGNALS)]
        while not (well := [post for post in exposed if post.is_well]):
            time.sleep(0.02)
            self.supervise()
        post = well[int(pick * len(well))]
        worker = post.worker
        match fault:
            case "sigkill":
                post.expected_exits = {-signal.SIGKILL}
                worker.kill()
            case "sigterm":
                post.stop()
            case "sigstop":
                worker.signal(signal.SIGSTOP)
                post.spell = _after(length, lambda: worker.signal(signal.SIGCONT))
            case "silent network":
                post.on_network(Proxy.silence)
                ending = [Proxy.cut] * (then_cut < 0.5) + [Proxy.resume]
                post.spell = _after(length, lambda: [post.on_network(each) for each in ending])
            case "cut connections":
                post.on_network(Proxy.cut)
            case "lost replies":
                for marker in (b"COMMIT", b"COMMIT", b'"key":', b"screen"):
                    post.on_network(Proxy.lose_reply, marker)
        self.supervise()

    def roll(self):
        """Stop one worker that is not of the current release. False once there is none."""
        self.supervise()
        stale = [post for post in self._posts if post.release != self.release]
        if stale and all(post.is_well for post in stale):
            stale[0].stop()
        return bool(stale)

    def await_calm(self):
        """Let every fault end, and finish on the new release, which can run any execution."""
        for post in self._posts:
            if post.spell:
                post.spell.join()
        self.release = bank.NEW
        while self.roll():
            time.sleep(0.02)

    def show_stacks(self):
        """In their logs, to tell where one is stuck."""
        for post in self._posts:
            if not post.is_supervised and post.has_begun:
                post.worker.signal(SHOW_STACKS)

    def read_log(self):
        return "".join(post.log.read_text() for post in self._posts)

    def _start(self, post):
        post.log.touch()
        post.expected_exits, post.release = set(), self.release
        post.log_start = post.log.stat().st_size
        build = self._build(listing(proxy.url for proxy in post.proxies), self.release)
        if post.is_supervised:
            post.worker = SupervisedProcess(build, post.log, **self._options)
        else:
            post.worker = WorkerProcess(build, post.log, queues=bank.QUEUES, **self._options)

    def _kill_all(self):
        for post in self._posts:
            if post.spell:
                post.spell.cancel()
            if post.worker:
                post.worker.kill()


def _after(seconds, action):
    timer = threading.Timer(seconds, action)
    timer.start()
    return timer
