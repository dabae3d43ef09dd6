"""For handlers that invoke the task "mail" from their bodies, and are then replayed."""


def payloads(app, task="mail"):
    return sorted(each.payload for each in app.list_executions(task=task))


def naps(ctx):
    ctx.sleep("first", "1h")
    ctx.sleep("second", "1h")
