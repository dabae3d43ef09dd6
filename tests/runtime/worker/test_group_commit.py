from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from durable.runtime.worker import group_commit
from durable.runtime.worker.background import BackgroundThreads
from durable.runtime.worker.group_commit import GroupCommit
from durable.runtime.worker.write_kinds import WriteKind
from tests.support.barriers import PATIENCE, eventually

ASKERS = 8


def test_after_a_slow_commit_the_next_waits_for_those_that_it_has_answered(monkeypatch):
    wait_for = GroupCommit._await_askers
    monkeypatch.setattr(GroupCommit, "_await_askers", lambda self, _: wait_for(self, PATIENCE))
    monkeypatch.setattr(group_commit, "_LINGER", PATIENCE)
    unwoken = []

    class Echo(WriteKind):
        def commit(self, writes, poll, timeouts):
            unwoken.append(len(commits._replies))
            if len(unwoken) == 1:  # the rest arrive meanwhile, so there are two groups
                eventually(lambda: len(commits._askers) == ASKERS)
            return writes

    commits = GroupCommit(BackgroundThreads(lambda *_: None), None, "test", Echo(None, None))
    with ThreadPoolExecutor(ASKERS) as threads:
        answers = list(threads.map(lambda _: [commits.ask(n) for n in range(20)], range(ASKERS)))
    commits.close()

    assert answers == [list(range(20))] * ASKERS
    assert set(unwoken) == {0}


def test_of_many_askers_the_next_commit_waits_for_half(monkeypatch):
    wait_for = GroupCommit._await_askers
    monkeypatch.setattr(GroupCommit, "_await_askers", lambda self, _: wait_for(self, PATIENCE))
    monkeypatch.setattr(group_commit, "_FEW_ASKERS", 2)
    monkeypatch.setattr(group_commit, "_LINGER", PATIENCE)
    commits = GroupCommit(BackgroundThreads(lambda *_: None), None, "test", WriteKind(None, None))
    mailboxes = [SimpleQueue() for _ in range(ASKERS)]
    commits._askers.update(mailboxes)
    commits._replies.extend((mailbox, 0) for mailbox in mailboxes[1:])
    commits._inbox.put(None)  # one has asked again

    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(commits._await_askers, 0)
        eventually(lambda: commits._awaited)
        awaited, woken = commits._awaited
        woken.put(None)
        waiting.result()

    assert awaited is mailboxes[ASKERS // 2 - 1]
