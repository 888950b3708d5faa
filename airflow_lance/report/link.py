"""The task's link to its report."""

from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from airflow.sdk import BaseOperator, BaseOperatorLink
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.configuration import conf
from airflow.sdk.log import redact  # type: ignore[attr-defined]
from pydantic import TypeAdapter

from airflow_lance.attempts import identity_of
from airflow_lance.report import URL_PREFIX
from airflow_lance.report.contents import Report

XCOM_KEY = "lance_report"


class RunReportLink(BaseOperatorLink):
    name = "Run report"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        if not getattr(operator, "has_report", False):
            return ""
        base = (conf.get("api", "base_url", fallback=None) or "").rstrip("/")
        return f"{base}{URL_PREFIX}/report?{urlencode(identity_of(ti_key))}"


def keep(report: Report, task_instance: Any) -> None:
    """Stores a report in Airflow's database. It bypasses any XCom backend, which the API server cannot read."""
    measured = report.measurements
    masked = replace(
        report,
        query=str(redact(report.query)),
        parameters={name: str(redact(value, name)) for name, value in report.parameters.items()},
        error=report.error and str(redact(report.error)),
        measurements=measured and replace(measured, plan=[str(redact(line)) for line in measured.plan]),
    )
    BaseXCom.set(XCOM_KEY, TypeAdapter(Report).dump_python(masked, mode="json"), **identity_of(task_instance))
