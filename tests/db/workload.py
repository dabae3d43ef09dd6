"""One workflow that passes through most of our statements, with awkward text in it."""

from datetime import UTC, timedelta

from sqlalchemy.orm import Session

from durable import Worker, services
from durable.services.queries.overview import list_workers

TEXT = "€ \\n 100% 'é'"


def assert_works(app, engine, **session_options):
    @app.task
    def child(ctx, text):
        return ctx.transaction("keep", lambda session: text)

    @app.task
    def order(ctx, text):
        kept = ctx.invoke_and_wait("child", child, ctx.step(TEXT, lambda: text))
        return [kept, ctx.wait_for_event("paid", TEXT, match={"n": TEXT}, timeout="1h")["n"]]

    with Session(**session_options or {"bind": engine}) as session, Worker(app) as worker:
        handle = app.invoke(order, TEXT, meta={TEXT: 0.1}, dedupe_key=TEXT, session=session)
        later = app.invoke(order, TEXT, delay="30m", session=session)
        app.schedule(TEXT, child, TEXT, cron="0 3 1 1 *", session=session)
        session.commit()
        worker.drain()
        assert TEXT[0] in app.explain(handle, session=session)
        app.emit(TEXT, {"n": TEXT}, session=session)
        session.commit()
        worker.drain()

        assert handle.result(timeout=0) == [TEXT, TEXT]
        for read in (app.get_execution(later), services.get_execution(session, later)):
            assert (read.id, read.payload) == (later.id, TEXT)
            assert read.run_at.tzinfo is UTC
            assert read.run_at - read.created_at == timedelta(minutes=30)
        [found] = app.list_executions(meta={TEXT: 0.1}, task="order", session=session)
        assert found.meta == {TEXT: 0.1}
        assert app.queue_stats(session=session).keys() == app.queue_stats().keys() == {"default"}
        assert len(list_workers(session)) == 1
        assert app.cancel(later, reason=TEXT, session=session)
        app.retry(later, session=session)
