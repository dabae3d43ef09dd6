"""Dismissing a failed compensation, and what the other commands then make of it."""

from durable import PermanentError


def test_a_dismissed_refund_is_shown_as_such_and_no_bulk_retry_pays_it(app, drain, cli):
    paid = []

    @app.task
    def refund(ctx, charge):
        if not paid:
            raise PermanentError("the bank is down")
        paid.append("by the task")

    @app.task
    def order(ctx):
        ctx.step("charge", str, compensate=refund)
        raise PermanentError("out of stock")

    handle = app.invoke(order)
    drain()
    [owed] = cli.json("list", "--owed")
    assert "is no compensation" in cli("dismiss", handle.id, code=1).output
    assert "take it from `durable list --owed`" in cli("dismiss", "order=2", code=2).output
    asked = cli("prune", "--older-than", "0s", input="n\n", code=1).stderr
    assert "with 1 compensation that `durable list --owed` shows" in asked
    paid.append("by hand")
    assert cli("dismiss", f" {owed['id'].upper()} ").stdout == "Dismissed 1 compensation.\n"

    assert cli.json("retry", "--all", "--dry-run") == {"matched": [str(handle.id)]}
    assert "was dismissed" in cli("retry", "--all", "--yes", code=1).output
    assert "has been dismissed" in cli("retry", owed["id"], code=1).output
    drain()
    assert paid == ["by hand"]

    assert "dismissed" in cli("list", "--task", "refund").stdout
    assert "refund dismissed" in cli("show", handle.id).stdout
    assert cli.json("list", "--task", "refund")[0]["is_dismissed"]
    assert "refund" not in cli("failures").stdout
