"""Mounts the pages in Airflow's API server, and has that server mask Lance's secret options."""

from typing import Any

from airflow._shared.secrets_masker import _secrets_masker
from airflow.plugins_manager import AirflowPlugin

from airflow_lance.report import URL_PREFIX
from airflow_lance.report.link import RunReportLink, TableLink

#: Parts of the names of Lance's secret options that Airflow would show in clear in a connection's Extra.
_SECRET_NAMES = ("account_key", "master_key", "sas_key", "customer_key", "encryption_key")


class _LazyApp:
    """Every Airflow process loads the plugin, and only the API server should load the server's code."""

    async def __call__(self, *request: Any) -> None:
        from airflow_lance.report.server import app

        await app(*request)


class _AskedByTheServer:
    """Has the API server ask for each try's address. Otherwise it shows the one that the latest try has stored."""

    @property
    def operators(self) -> list[type]:
        from airflow_lance import operators
        from airflow_lance.operators.publishing import LancePublishingOperator

        exported = (getattr(operators, name) for name in operators.__all__)
        return [
            each for each in exported if isinstance(each, type) and issubclass(each, LancePublishingOperator)
        ]


class _ReportOfEachTry(_AskedByTheServer, RunReportLink):  # type: ignore[override]
    pass


class _TableOfEachTask(_AskedByTheServer, TableLink):  # type: ignore[override]
    pass


class LancePlugin(AirflowPlugin):
    name = "lance"
    fastapi_apps = [{"name": "Lance run reports", "app": _LazyApp(), "url_prefix": URL_PREFIX}]  # noqa: RUF012
    operator_extra_links = [_ReportOfEachTry(), _TableOfEachTask()]  # noqa: RUF012

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        masker = _secrets_masker()
        masker.sensitive_variables_fields = sorted({*masker.sensitive_variables_fields, *_SECRET_NAMES})
