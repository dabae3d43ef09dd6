"""The command line gives the dashboard's figures, and takes its actions."""

import re

from durable import PermanentError


def test_an_incident_is_read_and_handled(cli, app, drain, clock):
    @app.task
    def charge(ctx, why):
        raise PermanentError(why)

    assert cli("status").stdout == "Nothing needs attention.\n"
    *down, _ = app.invoke_many(charge, ["no reply to 7", "no reply to 8x2", "fraud"])
    app.invoke(charge, "later", delay="1h")
    app.schedule("nightly", charge, "fraud", cron="0 0 29 2 *")
    drain()
    clock.advance("2h")

    queues = cli("queues")
    assert re.search(r"default +no worker +1 ", queues.stdout)
    assert queues.stderr in cli("status", code=1).stdout
    assert "No live worker serves" in queues.stderr
    assert len(cli.json("list", "--counted-as", "ready")) == 1
    assert [len(cli.json("list", f"--ended-{end}", "1h")) for end in ("since", "until")] == [0, 3]
    assert cli.json("show", str(down[0])[-8:])["id"] == str(down[0])

    largest, other = cli.json("failures")
    assert (largest["count"], other["count"]) == (2, 1)
    assert largest["group"] in cli("failures").stdout
    by_text = cli.json("failures", "--error", other["error"].upper(), "--since", "Yesterday")
    assert by_text == [other]
    retried = cli.json("retry", "--error-group", largest["group"], "-y")["retried"]
    assert retried == [str(each) for each in down]

    cli("schedules", "pause", " nightly ")
    run = cli("schedules", "run", "nightly").stdout.strip()
    [listed] = cli.json("schedules")
    assert (listed["status"], listed["next_at"], listed["last_run"]["id"]) == ("paused", None, run)
    cli("schedules", "resume", "nightly")
    assert re.search(r"active .* pending, ", cli("schedules").stdout)
    assert "no schedule" in cli("schedules", "pause", "nihgtly", code=3).stderr
