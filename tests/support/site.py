"""The real operators and pages over Airflow's real tables, in this process. It plays the scheduler and Spark."""

import html
import logging
import re
from datetime import UTC, datetime
from types import SimpleNamespace

from airflow import settings
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
from airflow.api_fastapi.core_api.security import get_user
from airflow.models import import_all_models
from airflow.models.base import Base
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, delete, insert, select, update
from sqlalchemy.orm import scoped_session, sessionmaker

from airflow_lance.attempts import identity_of
from airflow_lance.operators import LanceBackfillOperator, LanceSnapshotOperator, LanceStatusOperator
from airflow_lance.operators.base import LanceOperator
from airflow_lance.operators.spark_job import LanceSparkJobOperator
from airflow_lance.report import kept, server
from tests.support.auth import OwnDagOnly
from tests.support.days import COPY, day
from tests.support.tasks import StateStore, context
from tests.support.without_spark import LocalLauncher


class Page:
    def __init__(self, response):
        self.status, self.html = response.status_code, response.text
        body = self.html.partition("<body>")[2]
        self.text = " ".join(
            html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"<t[dh]|</b>", r" \g<0>", body))).split()
        )
        found = re.findall(r'<a href="([^"]*)">(.*?)</a>', body)
        #: Text → address.
        self.links = {html.unescape(text): html.unescape(address) for address, text in found}
        found = re.findall(r'<a class="cell[^>]*href="([^"]*)"[^>]*title="[-\d :]*: ([^".]*)', body)
        #: What each of the calendar's cells says, and where it leads.
        self.cells = [(title, address) for address, title in found]


class Site:
    def __init__(self, folder, monkeypatch):
        import_all_models()
        self.engine = create_engine(f"sqlite:///{folder}/airflow.db")
        Base.metadata.create_all(self.engine)
        monkeypatch.setattr(settings, "NonScopedSession", sessionmaker(self.engine))
        monkeypatch.setattr(settings, "Session", scoped_session(settings.NonScopedSession))
        monkeypatch.setattr(kept, "_set_xcom", self.set_xcom)
        (log := logging.getLogger("task")).setLevel(logging.INFO)
        monkeypatch.setattr(LanceOperator, "log", log)  # for caplog
        monkeypatch.setattr(server, "get_auth_manager", OwnDagOnly)
        monkeypatch.setattr(server.app, "dependency_overrides", {get_user: lambda: self._user})
        monkeypatch.setattr(
            LanceSparkJobOperator, "submit", lambda _, __, *job: LocalLauncher(query=self.query).launch(*job)
        )
        #: What plays the query.
        self.query = COPY
        self._tasks = {}

    def start(self, task, dag="d", run="r", map_index=-1):
        """Starts a task's first try, or its next as after a clear. Returns its context."""
        names = {"dag_id": dag, "task_id": task.task_id, "run_id": run, "map_index": map_index}
        known = self._tasks.setdefault(tuple(names.values()), SimpleNamespace(tries=0, state=StateStore()))
        known.tries += 1
        with create_session() as session:
            session.execute(delete(XComModel).filter_by(**names))
            if not session.scalar(select(DagRun.id).filter_by(dag_id=dag, run_id=run)):
                times = {"run_after": datetime.now(UTC), "log_template_id": 1}
                session.execute(insert(DagRun).values(dag_id=dag, run_id=run, run_type="manual", **times))
            if known.tries == 1:
                session.execute(insert(TaskInstance).values(**names, pool="default_pool"))
        given = context(known.tries, known.tries - 1, known.state)
        vars(given["ti"]).update(names)
        task.render_template_fields(given | {"dag": task.get_dag(), "dag_run": SimpleNamespace(conf={})})
        return given

    def run(self, task, **where):
        given = self.start(task, **where)
        state = "failed"
        try:
            result = task.execute(given)
            state = "success"
        finally:
            with create_session() as session:
                session.execute(
                    update(TaskInstance).filter_by(**identity_of(given["ti"])).values(state=state)
                )
        return result

    def pin(self, uri, dag="d", run="r", **options):
        return self.run(LanceSnapshotOperator(task_id="pin", uri=uri, **options), dag=dag, run=run)

    def backfill(self, pin, target, days, dag="d", run="r", **options):
        options = {"partitions": [{"ds": day(n)} for n in days], "allow_empty": True, **options}
        task = LanceBackfillOperator(
            task_id="job", sources={"t": pin}, sql=":ds", target_uri=target, **options
        )
        return self.run(task, dag=dag, run=run)

    def status(self, uri, dag="watch", **options):
        return self.run(LanceStatusOperator(task_id="status", uri=uri, **options), dag=dag)

    def delete_run(self, run):
        with create_session() as session:
            for model in (XComModel, TaskInstance, DagRun):
                session.execute(delete(model).filter_by(run_id=run))

    def open(self, address, viewer=None):
        self._user = SimpleAuthManagerUser(username=viewer or "admin", role="viewer" if viewer else "admin")
        return Page(TestClient(server.app).get(address.removeprefix("/lance")))

    def table(self, uri, viewer=None):
        return self.open(self.open("/tables", viewer).links[uri], viewer)

    def report(self, task="job", dag="d", run="r"):
        return self.open(f"/report?dag_id={dag}&run_id={run}&task_id={task}")

    def set_xcom(self, key, value, instance):
        XComModel.set(key, value, **identity_of(instance), serialize=False)
