"""Shows a task's report to those who may read its XComs."""

import json

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import HTMLResponse
from sqlalchemy import select

from airflow_lance.report.contents import stored_report
from airflow_lance.report.link import XCOM_KEY
from airflow_lance.report.page import CONTENT_POLICY, render

app = FastAPI(openapi_url=None)


@app.get("/report", dependencies=[Depends(requires_access_dag("GET", DagAccessEntity.XCOM))])
def report(dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> HTMLResponse:
    identity = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
    with create_session() as session:
        stored = session.scalar(select(XComModel.value).filter_by(key=XCOM_KEY, **identity))
    if stored is None:
        raise HTTPException(404, "This task has no report. A new try, or a clear, removes the last one.")
    page = render(stored_report(json.loads(stored) if isinstance(stored, str) else stored))
    return HTMLResponse(
        page, headers={"Content-Security-Policy": CONTENT_POLICY, "Cache-Control": "no-store"}
    )
