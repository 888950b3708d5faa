"""Real parts on loopback: a Spark standalone cluster, and Airflow with its scheduler."""

import contextlib
import json
import os
import re
import shlex
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.request
import venv
from importlib.metadata import distribution
from pathlib import Path

import psutil
import pyspark
from packaging.requirements import Requirement

from tests.support.manual import ROOT

SPARK_HOME = Path(pyspark.__file__).parent
#: The tests' JVMs live for seconds, so the optimising compiler would only take a core from them.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
PASSWORD = "a dummy password"


def airflow_lance(*arguments, cwd=None, **environment):
    command = [Path(sys.executable).with_name("airflow-lance"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=300, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}"
        time.sleep(pause)
    return result


def get_json(url, **request):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, **request), timeout=60) as response:
            return json.load(response)
    except OSError:
        return None


def kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def command_lines(root=None):
    """Of the processes that the tests started."""
    found = {}
    for process in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found[process] = " ".join(process.cmdline())
    return found


@contextlib.contextmanager
def running(command, log, env, cwd=None, **options):
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, stdout=output, stderr=output, env=env, cwd=cwd or log.parent, **options
        ) as process,
    ):
        try:
            yield process
        finally:
            kill_tree(process.pid)


def bare_python(folder, requirements=()):
    """An interpreter that has only these distributions and what they require, as pip would install them."""
    venv.create(folder, symlinks=True)
    site, pending, seen = (
        next(folder.glob("lib/python*/site-packages")),
        list(map(Requirement, requirements)),
        set(),
    )
    while pending:
        installed = distribution((wanted := pending.pop()).name)
        assert installed.version in wanted.specifier
        if installed.name not in seen:
            seen.add(installed.name)
            pending += [
                r for r in map(Requirement, installed.requires or ()) if not r.marker or r.marker.evaluate()
            ]
            for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
                (site / top).symlink_to(installed.locate_file(top))
    return str(folder / "bin" / "python")


def manuals_worker_requirements():
    return shlex.split(
        re.search(r"Standalone \| `pip install (.*?)`", (ROOT / "docs/deployment.md").read_text())[1]
    )


class Cluster:
    def __init__(self, folder, cores=2):
        self.cores = cores
        self.folder, self.port, self.ui_port = folder, free_port(), free_port()
        self.app_ui_port = free_port()
        self.url = f"spark://127.0.0.1:{self.port}"
        self.python = bare_python(folder / "python", manuals_worker_requirements())

    @contextlib.contextmanager
    def started(self):
        env = os.environ | {
            "SPARK_HOME": str(SPARK_HOME),
            "SPARK_DAEMON_MEMORY": "256m",
            "SPARK_DAEMON_JAVA_OPTS": f"{QUICK_JVM} -Dspark.master.rest.enabled=false",
            "SPARK_SCALA_VERSION": "2.13",
        }
        launch, on_loopback = str(SPARK_HOME / "bin" / "spark-class"), ["--host", "127.0.0.1"]
        master = [launch, "org.apache.spark.deploy.master.Master", *on_loopback, "--port", str(self.port)]
        worker = [
            launch,
            "org.apache.spark.deploy.worker.Worker",
            *on_loopback,
            "--cores",
            str(self.cores),
            "--memory",
            "2g",
        ]
        worker += ["--work-dir", str(self.folder / "work"), "--webui-port", "0", self.url]
        with running([*master, "--webui-port", str(self.ui_port)], self.folder / "master.log", env):
            wait_for(self.state, "the Spark master")
            with running(worker, self.folder / "worker.log", env) as self.worker:
                wait_for(lambda: self.state()["aliveworkers"], "the Spark worker")
                yield self

    def client_conf(self, site):
        """A SPARK_CONF_DIR whose jobs use the workers' Python, and keep a UI and an event log."""
        for name in ("conf", "events"):
            (self.folder / name).mkdir()
        settings = {
            "spark.pyspark.python": self.python,
            "spark.pyspark.driver.python": sys.executable,
            "spark.ui.enabled": "true",
            "spark.ui.port": self.app_ui_port,
            "spark.eventLog.enabled": "true",
            "spark.eventLog.compress": "false",
            "spark.eventLog.dir": self.folder / "events",
        }
        lines = [
            (site / "spark-defaults.conf").read_text(),
            *(f"{key} {value}" for key, value in settings.items()),
        ]
        (self.folder / "conf" / "spark-defaults.conf").write_text("\n".join(lines))
        return str(self.folder / "conf")

    def state(self):
        return get_json(f"http://127.0.0.1:{self.ui_port}/json/")


def airflow_environment(home, **extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    return inherited | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
        "AIRFLOW_CONN_SPARK_DEFAULT": json.dumps({"conn_type": "spark", "host": "local[1]"}),
        **extra,
    }


class Airflow:
    def __init__(self, home, **environment):
        self.home, port = home, free_port()
        #: The log of each part → its process.
        self.parts = {}
        self.url = f"http://127.0.0.1:{port}"
        self.env = (
            airflow_environment(
                home,
                AIRFLOW__API__HOST="127.0.0.1",
                AIRFLOW__API__PORT=str(port),
                AIRFLOW__API__BASE_URL=self.url,
                AIRFLOW__API_AUTH__JWT_SECRET="a dummy secret that is long enough for the signature algorithm!!!",
                AIRFLOW__CORE__EXECUTOR="LocalExecutor",
                AIRFLOW__CORE__PARALLELISM="3",
                AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS="admin:admin",
                AIRFLOW__CORE__TEST_CONNECTION="Enabled",
                AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL="3600",
                AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE="false",
                AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL="2",
            )
            | environment
        )

    @contextlib.contextmanager
    def started(self, dags, *more_parts):
        users = re.findall(r"(\w+):", self.env["AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS"])
        (self.home / "simple_auth_manager_passwords.json.generated").write_text(
            json.dumps(dict.fromkeys(users, PASSWORD))
        )
        self.create_database()
        with contextlib.ExitStack() as stack:
            for part in (["api-server"], ["scheduler", "--skip-serve-logs"], ["dag-processor"], *more_parts):
                command = [sys.executable, "-m", "airflow", *part]
                log = self.home / f"{part[0]}.log"
                self.parts[log] = stack.enter_context(running(command, log, self.env))
            login = {
                "data": json.dumps({"username": "admin", "password": PASSWORD}).encode(),
                "headers": {"Content-Type": "application/json"},
            }
            token = wait_for(lambda: get_json(f"{self.url}/auth/token", **login), "the API server")
            self._token = token["access_token"]
            for dag in dags:
                wait_for(
                    lambda dag=dag: self.query("SELECT 1 FROM serialized_dag WHERE dag_id = ?", dag), dag, 120
                )
            yield self

    def create_database(self):
        self.cli("db", "migrate")
        with contextlib.closing(sqlite3.connect(self.home / "airflow.db")) as database:
            database.execute("PRAGMA journal_mode=WAL")

    def cli(self, *arguments):
        done = subprocess.run(
            [sys.executable, "-m", "airflow", *arguments], env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def api(self, path, body=None, method=None):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/api/v2/{path}", data, headers, method=method)
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def query(self, sql, *values):
        for log, process in self.parts.items():
            assert process.poll() is None, f"A part of Airflow has died: {log.read_text()[-2000:]}"
        with contextlib.closing(sqlite3.connect(self.home / "airflow.db", timeout=60)) as database:
            return database.execute(sql, values).fetchall()

    def trigger(self, dag, logical_date=None, **conf):
        return self.api(f"dags/{dag}/dagRuns", {"logical_date": logical_date, "conf": conf})["dag_run_id"]

    def backfill(self, dag, first_day, last_day, **options):
        """On SQLite, Airflow makes a backfill in steps that fail if another part writes or reads between them."""
        days = {"from_date": f"{first_day}T00:00:00Z", "to_date": f"{last_day}T00:00:00Z"}
        others = [psutil.Process(part.pid) for log, part in self.parts.items() if log.stem != "api-server"]
        with contextlib.ExitStack() as stack:
            with contextlib.closing(sqlite3.connect(self.home / "airflow.db", timeout=60)) as database:
                database.execute("BEGIN IMMEDIATE")  # so that none is stopped while it has the lock
                for process in others:
                    process.suspend()
                    stack.callback(process.resume)
            self.api("backfills", {"dag_id": dag, **days, **options})

    def finished(self, dag, run_id):
        sql = "SELECT state FROM dag_run WHERE dag_id = ? AND run_id = ? AND state IN ('success', 'failed')"
        return wait_for(lambda: self.query(sql, dag, run_id), f"{dag} {run_id}", 900)[0][0]

    def xcom(self, dag, run_id, task, key="return_value"):
        return self.api(f"dags/{dag}/dagRuns/{run_id}/taskInstances/{task}/xcomEntries/{key}")["value"]

    def tries(self, dag, run_id, task):
        return self.api(f"dags/{dag}/dagRuns/{run_id}/taskInstances/{task}")["try_number"]

    def log(self, dag, run_id, task):
        folder = self.home / "logs" / f"dag_id={dag}" / f"run_id={run_id}" / f"task_id={task}"
        return "".join(path.read_text() for path in sorted(folder.glob("*.log")))

    def clear(self, dag, run_id, task):
        body = {"dry_run": False, "only_failed": False, "dag_run_id": run_id, "task_ids": [task]}
        self.api(
            f"dags/{dag}/clearTaskInstances", body | {"include_downstream": True, "reset_dag_runs": True}
        )
