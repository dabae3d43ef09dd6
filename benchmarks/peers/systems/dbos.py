"""DBOS Transact, talking to nothing but the database."""

import signal
from typing import ClassVar

from dbos import DBOS, DBOSClient, DBOSConfig, SQLAlchemyDatasource

from benchmarks.peers.systems.base import ADD_TO_LEDGER, STEP_COUNT, OnStart, Options, System, only
from benchmarks.support.database import engine_for

# Parents that filled their own queue's slots would starve their children.
MAIN, CHILDREN = "main", "children"
EAGER = {"worker_concurrency": 200, "polling_interval_sec": 0.01, "pool_pre_ping": False}


def launch(url: str, options: Options) -> None:
    config: DBOSConfig = {
        "name": "benchmark",
        "application_version": "benchmark",
        "system_database_url": url,
        "db_engine_kwargs": only(options, "pool_pre_ping"),
        "enable_otlp": False,
        "log_level": "ERROR",
    }
    if "max_executor_threads" in options:
        config["max_executor_threads"] = options["max_executor_threads"]
    DBOS(config=config)
    DBOS.launch()


class Adapter(System):
    distribution = "dbos"
    sizes: ClassVar = {
        "noop": 1000,
        "steps": 300,
        "child": 200,
        "reply": 200,
        "transactions": 150,
        "invoke": 500,
        "invoke-many": 1000,
    }
    tuning: ClassVar = {
        "noop": {**EAGER, "worker_concurrency": 500, "max_executor_threads": 8},
        "steps": {**EAGER, "max_executor_threads": 8},
        "reply": {**EAGER, "result_polling_sec": 0.2},
        "transactions": {**EAGER, "max_executor_threads": 8},
        "child": {**EAGER, "result_polling_sec": 0.2},
    }

    def __init__(self, url: str) -> None:
        launch(url, {})  # Launching is what creates its schema.
        DBOS.destroy()
        self.engine = engine_for(url)
        self.client = DBOSClient(system_database_engine=self.engine)

    def submit(self, task: str, number: int) -> None:
        self.client.enqueue({"queue_name": MAIN, "workflow_name": task}, number)

    def submit_many(self, task: str, numbers: range) -> None:
        with self.engine.begin() as conn:  # It has no bulk call.
            for number in numbers:
                self.client.enqueue_in_transaction(
                    conn, {"queue_name": MAIN, "workflow_name": task}, number
                )

    def count_finished(self, task: str) -> str:
        return (
            "SELECT count(*) FROM dbos.workflow_status "
            f"WHERE name = '{task}' AND status = 'SUCCESS'"
        )

    def close(self) -> None:
        self.client.destroy()
        self.engine.dispose()

    @staticmethod
    def serve(url: str, options: Options, on_start: OnStart) -> None:
        result_polling = options.get("result_polling_sec")

        @DBOS.step()
        def identity(number: int) -> int:
            return number

        @DBOS.workflow(name="noop")
        def noop(number: int) -> None:
            on_start(number)

        @DBOS.workflow(name="steps")
        def steps(number: int) -> int:
            on_start(number)
            return sum(identity(index) for index in range(STEP_COUNT))

        @DBOS.workflow(name="echo")
        def echo(number: int) -> int:
            return number

        @DBOS.workflow(name="child")
        def child(number: int) -> int:
            on_start(number)
            handle = DBOS.enqueue_workflow(CHILDREN, echo, number)
            return handle.get_result(polling_interval_sec=result_polling or 1.0)

        @DBOS.workflow(name="answer")
        def answer(asker: str, number: int) -> None:
            DBOS.send(asker, number, "answered")

        @DBOS.workflow(name="reply")
        def reply(number: int) -> None:
            on_start(number)
            DBOS.enqueue_workflow(CHILDREN, answer, str(DBOS.workflow_id), number)
            DBOS.recv("answered")

        source = SQLAlchemyDatasource.create(url, only(options, "pool_pre_ping"))

        @source.transaction(isolation_level="READ COMMITTED")
        def add_to_ledger(number: int) -> None:
            source.sql_session().execute(ADD_TO_LEDGER, {"number": number})

        @DBOS.workflow(name="transactions")
        def transactions(number: int) -> None:
            on_start(number)
            for _ in range(STEP_COUNT):
                add_to_ledger(number)

        launch(url, options)
        # Polling a second queue costs CPU, so only the workloads with children have one.
        for queue in (CHILDREN, MAIN) if result_polling else (MAIN,):
            DBOS.register_queue(
                queue, **only(options, "worker_concurrency", "polling_interval_sec")
            )
        while True:
            signal.pause()
