"""Shows what tasks have recorded to those who may read those tasks' XComs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import urlencode

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models.dag import DagModel
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from sqlalchemy import select
from starlette.exceptions import HTTPException as AnyHTTPException

from airflow_lance.report import URL_PREFIX
from airflow_lance.report.html import content_policy, fill
from airflow_lance.report.known_tables import KnownTables, MaySee, with_authors_hidden, with_runs_hidden
from airflow_lance.report.link import AirflowLinks
from airflow_lance.report.page import render
from airflow_lance.report.records import Records
from airflow_lance.report.remedies import InAirflow
from airflow_lance.report.table_page import render_list, render_table

#: A database fails on a NUL, or on a larger number than its column holds.
Name = Annotated[str, Query(pattern=r"^[^\x00]*$")]
MapIndex = Annotated[int, Query(ge=-1, lt=2**31)]

app = FastAPI(openapi_url=None)


@dataclass(frozen=True)
class Visit:
    """One request of someone who has signed in."""

    records: Records
    may_see: MaySee

    @property
    def links(self) -> AirflowLinks:
        return AirflowLinks(self.records.exists)

    def task(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> dict[str, Any]:
        """Raises if the viewer may not see it."""
        if not self.may_see(dag_id):
            raise HTTPException(HTTPStatus.FORBIDDEN)
        return {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}


def visit_of(user: GetUserDep) -> Iterator[Visit]:
    # FastAPI may run this and the route in different threads.
    with create_session(scoped=False) as session:
        dag_ids = list(session.scalars(select(DagModel.dag_id)))
        teams = DagModel.get_dag_id_to_team_name_mapping(dag_ids, session=session)

        @cache
        def may_see(dag_id: str) -> bool:
            details = DagDetails(id=dag_id, team_name=teams.get(dag_id))
            return get_auth_manager().is_authorized_dag(
                method="GET", access_entity=DagAccessEntity.XCOM, details=details, user=user
            )

        yield Visit(Records(session), may_see)


VisitDep = Annotated[Visit, Depends(visit_of)]


@app.get("/tables")
def tables(visit: VisitDep) -> HTMLResponse:
    return _page(render_list(KnownTables(visit.records.looks(), visit.may_see), visit.links))


@app.get("/table")
def table(
    visit: VisitDep,
    key: Name = "",
    dag_id: Name = "",
    run_id: Name = "",
    task_id: Name = "",
    map_index: MapIndex = -1,
) -> HTMLResponse:
    """Shows the table that a task has recorded, or else the one with that key."""
    task = None
    if dag_id:
        task = visit.task(dag_id, run_id, task_id, map_index)
        key = visit.records.table_of(task) or key
    elif not key:
        raise HTTPException(HTTPStatus.NOT_FOUND)
    known_tables = KnownTables(visit.records.looks(), visit.may_see)
    known = known_tables.find(key)
    status = None
    if known:
        status = visit.records.page(known.shown.task, known.key)
    elif task:  # release 0.3.0 kept no summary
        status = visit.records.page(task, key)
    if status is None:
        return _unknown_table(visit.links, task)
    airflow = InAirflow(visit.links, task, known_tables, known, visit.records.pinned_by, visit.may_see)
    return _page(render_table(with_runs_hidden(status, visit.may_see), airflow))


@app.get("/report")
def report(
    visit: VisitDep,
    dag_id: Name,
    run_id: Name,
    task_id: Name,
    map_index: MapIndex = -1,
    try_number: int | None = None,
) -> HTMLResponse:
    task = visit.task(dag_id, run_id, task_id, map_index)
    links = visit.links
    if not visit.records.exists(task):
        advice = "Its run may have been deleted. `airflow-lance history URI` lists what was published."
        return _message(
            HTTPStatus.NOT_FOUND, "There is no such task", advice, {"Open the DAG": links.dag(task)}
        )
    reports = visit.records.reports(task)
    found = reports.get(try_number or max(reports, default=0))
    if found is None:
        return _message(
            HTTPStatus.NOT_FOUND,
            f"Try {try_number} has no report" if try_number else "This task has no report",
            "A try keeps its report when it ends, so if it is running, come back then. One that was skipped or killed "
            "has none: see its log. A task that only stages a job leaves the report to its LanceReceiptOperator.",
            {"Open the task": links.task(task, try_number)}
            | {f"Report of try {number}": links.report(task, number) for number in sorted(reports)},
        )
    return _page(render(with_authors_hidden(found, visit.may_see), links, sorted(reports)))


@app.exception_handler(AnyHTTPException)
def refusal(request: Request, error: AnyHTTPException) -> HTMLResponse:
    base = AirflowLinks().base
    back = f"{base}{URL_PREFIX}/{request.url.path.rpartition('/')[2]}?{request.url.query}"
    sign_in = {"Sign in": f"{base}/api/v2/auth/login?{urlencode({'next': back})}"}
    if error.status_code == HTTPStatus.UNAUTHORIZED:
        return _message(
            error.status_code, "You are signed out", "Sign in to Airflow to see this page.", sign_in
        )
    if error.status_code == HTTPStatus.FORBIDDEN:
        advice = (
            "It needs the right to read this DAG's XComs. Ask your Airflow's admin for that, or sign in anew."
        )
        return _message(error.status_code, "You may not see this page", advice, sign_in)
    return wrong_address(request, error)


@app.exception_handler(RequestValidationError)
def wrong_address(_: Request, __: Exception) -> HTMLResponse:
    advice = "Choose a table from the list. Or open a task, and follow Run report or Table under its Details."
    return _message(
        HTTPStatus.NOT_FOUND, "There is no such page", advice, {"All tables": AirflowLinks().tables()}
    )


def _unknown_table(links: AirflowLinks, task: Mapping[str, Any] | None) -> HTMLResponse:
    actions: dict[str, str | None] = {"All tables": links.tables()}
    if task:
        actions["Open the task"] = links.task(task)
    return _message(
        HTTPStatus.NOT_FOUND,
        "Nothing is known of this table yet",
        "Its page appears when a task that you may see has reached it, and has ended. A task whose table is a "
        "template must have run, too. A LanceStatusOperator records the page at any time.",
        actions,
    )


def _message(status: int, title: str, advice: str, actions: Mapping[str, str | None]) -> HTMLResponse:
    return _page(fill("message.html", AirflowLinks(), title=title, advice=advice, actions=actions), status)


def _page(page: str, status: int = HTTPStatus.OK) -> HTMLResponse:
    headers = {"Content-Security-Policy": content_policy(is_served=True), "Cache-Control": "no-store"}
    return HTMLResponse(page, status, headers)
