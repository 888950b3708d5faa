"""Mounts the report's page in Airflow's API server."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_lance.report import URL_PREFIX


class _LazyApp:
    """Every Airflow process loads the plugin, and only the API server should load the server's code."""

    async def __call__(self, *request: Any) -> None:
        from airflow_lance.report.server import app

        await app(*request)


class LancePlugin(AirflowPlugin):
    name = "lance"
    fastapi_apps = [{"name": "Lance run reports", "app": _LazyApp(), "url_prefix": URL_PREFIX}]  # noqa: RUF012
