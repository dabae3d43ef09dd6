"""A wrong option is refused where it is declared, with the fix."""

import pytest

from durable import Durable, Retry


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"cron": "every day"}, '"0 9 \\* \\* mon-fri"'),
        ({"cron": "0 0 30 2 *"}, "is not valid"),
        ({"cron": "@daily", "timezone": "Berlin"}, '"Europe/Berlin"'),
        ({"cron": "@daily", "timezone": "America/New_Yrok"}, '"America/New_York"'),
        ({"cron": "@daily", "catch_up": True}, '"latest", "all" or "none"'),
        ({"catch_up": "all"}, "without cron="),
        ({"timezone": "UTC"}, "without cron= or window="),
        ({"match": {"a": 1}}, "without on_event="),
        ({"concurrency": 0}, "from 1"),
        ({"group_concurrency": 1.5}, "whole number"),
        ({"rate_limit": "100/m"}, r'\(100, "1m"\)'),
        ({"rate_limit": (100, 60)}, 'write "60s"'),
        ({"window": ("10pm", "6am")}, "24-hour clock"),
        ({"window": ("9:00", "09:00")}, "leave it out"),
        ({"remove_on_complete": 7}, "needs a unit"),
        ({"dead_letter": "task"}, "name another task"),
        ({"retry": 3}, r"Retry\(attempts=5\)"),
        ({"retries": 3}, "use name, queue, retry"),
    ],
)
def test_a_wrong_option_names_the_fix(options, fix):
    with pytest.raises(ValueError, match=fix):
        Durable().task(lambda ctx: None, name="task", **options)


@pytest.mark.parametrize(
    ("declare", "fix"),
    [
        (lambda app: app.task(lambda ctx, payload: None, cron="@daily"), "app.schedule"),
        (lambda app: app.batch_task(size=0), "from 1"),
        (lambda app: app.batch_task()(lambda ctx: None), r"\(ctx, payloads\)"),
        (lambda app: app.batch_task(cron="@daily")(lambda ctx, payloads: None), "not an option"),
        (lambda app: Retry(attempts=0), "from 1"),
        (lambda app: Retry(delay=5), 'write "5s"'),
    ],
)
def test_a_wrong_declaration_names_the_fix(declare, fix):
    with pytest.raises(ValueError, match=fix):
        declare(Durable())
