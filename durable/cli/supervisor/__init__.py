"""Running workers in processes that can be killed and replaced.

`loop` is the supervisor, and `supervised` is what runs in each worker. Only the latter imports the
app or the engine, so the supervisor has no connection: a dead worker's claims are settled by the
next worker to start.
"""
