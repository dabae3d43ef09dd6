"""The inside of a running worker, for tests that must time something by it."""


def in_its_cell(worker):
    [only] = worker._lifecycle.workers
    return only
