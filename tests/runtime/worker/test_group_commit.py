from concurrent.futures import ThreadPoolExecutor

from durable.runtime.worker import group_commit
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.group_commit import GroupCommit
from tests.support.barriers import PATIENCE, eventually

ASKERS = 8


def test_after_a_slow_commit_the_next_waits_for_those_that_it_has_answered(monkeypatch):
    wait_for = GroupCommit._await_askers
    monkeypatch.setattr(GroupCommit, "_await_askers", lambda self, _: wait_for(self, PATIENCE))
    monkeypatch.setattr(group_commit, "_SLOW_COMMIT", 0)
    unwoken = []

    def write(items, patient, timeouts):
        unwoken.append(len(commits._replies))
        if len(unwoken) == 1:  # the rest arrive meanwhile, so there are two groups
            eventually(lambda: len(commits._askers) == ASKERS)
        return items

    commits = GroupCommit("test", BackgroundThreads(lambda *_: None), None, write, None, -1)
    with ThreadPoolExecutor(ASKERS) as threads:
        answers = list(threads.map(lambda _: [commits.ask(n) for n in range(20)], range(ASKERS)))
    commits.close()

    assert answers == [list(range(20))] * ASKERS
    assert set(unwoken) == {0}
