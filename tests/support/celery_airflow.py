"""Airflow as it is deployed: on PostgreSQL, with its tasks sent through Redis to a Celery worker."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.servers import server_folder, wait_for_port, with_libraries
from tests.support.services import Airflow, free_port, running, wait_for

WORKER = [
    "celery",
    "worker",
    "--concurrency",
    "1",
    "--skip-serve-logs",
    "--without-mingle",
    "--without-gossip",
]


@contextlib.contextmanager
def postgresql(log):
    """Yields the URL of an empty database."""
    root, port, user = server_folder("postgresql"), free_port(), {}
    with tempfile.TemporaryDirectory() as folder:
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root, and another user may not be able to reach the checkout.
            root, user = shutil.copytree(root, Path(folder, "programs"), symlinks=True), {"user": "nobody"}
            shutil.chown(folder, "nobody")
        (programs,) = root.glob("usr/lib/postgresql/*/bin")
        env, data = with_libraries(root), ["-D", f"{folder}/data"]
        create = [
            programs / "initdb",
            *data,
            "--username=airflow",
            "--auth=trust",
            "--no-locale",
            "-EUTF8",
            "--no-sync",
        ]
        subprocess.run(create, env=env, cwd=folder, check=True, **user)
        serve = [programs / "postgres", *data, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with running(serve, log, env, cwd=folder, **user) as process:
            wait_for_port(port, process, log)
            wait_for(lambda: "ready to accept connections" in log.read_text(), "PostgreSQL", 60)
            yield f"postgresql://airflow@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def redis(log):
    """Yields the server's URL."""
    root, port = server_folder("redis"), free_port()
    command = [root / "usr/bin/redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running(command, log, with_libraries(root)) as process:
        wait_for_port(port, process, log)
        yield f"redis://127.0.0.1:{port}/0"


class CeleryAirflow(Airflow):
    def __init__(self, home, database, broker):
        self.database = database
        super().__init__(
            home,
            AIRFLOW__CORE__EXECUTOR="CeleryExecutor",
            AIRFLOW__CELERY__BROKER_URL=broker,
            AIRFLOW__CELERY__SYNC_PARALLELISM="1",
            AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=database.replace("postgresql:", "postgresql+psycopg2:"),
        )

    def create_database(self):
        self.cli("db", "migrate")

    def query(self, sql, *values):
        # Each wait polls the database, so a part that has crashed ends it at once.
        for log, process in self.parts.items():
            assert process.poll() is None, log.read_text()[-3000:]
        with psycopg.connect(self.database) as database:
            return database.execute(sql.replace("?", "%s"), values).fetchall()


@contextlib.contextmanager
def started(home, dags):
    """Yields a running Airflow that has parsed these DAGs. The servers' logs are in its home."""
    with (
        postgresql(home / "postgresql.log") as database,
        redis(home / "redis.log") as broker,
        CeleryAirflow(home, database, broker).started(dags, WORKER) as airflow,
    ):
        yield airflow
