"""Mounts the pages in Airflow's API server and its navigation, and has that server mask Lance's secret options."""

from typing import Any
from urllib.parse import quote, urlsplit

from airflow._shared.secrets_masker import _secrets_masker
from airflow.plugins_manager import AirflowPlugin

from airflow_lance.report import URL_PREFIX
from airflow_lance.report.link import AirflowLinks, RunReportLink, TableLink

#: Parts of the names of Lance's secret options that Airflow would show in clear in a connection's Extra.
_SECRET_NAMES = ("account_key", "master_key", "sas_key", "customer_key", "encryption_key")


class _LazyApp:
    """Every Airflow process loads the plugin, and only the API server should load the server's code."""

    async def __call__(self, *request: Any) -> None:
        from airflow_lance.report.server import app

        await app(*request)


def _operators_with(link: type) -> list[type]:
    """For these, the API server asks for each try's address. Otherwise it shows what the latest try has stored."""
    from airflow_lance import operators

    exported = [getattr(operators, name) for name in operators.__all__]
    return [each for each in exported if link in map(type, getattr(each, "operator_extra_links", ()))]


class _ReportOfEachTry(RunReportLink):
    @property
    def operators(self) -> list[type]:  # type: ignore[override]
        return _operators_with(RunReportLink)


class _TableOfEachTask(TableLink):
    @property
    def operators(self) -> list[type]:  # type: ignore[override]
        return _operators_with(TableLink)


def _icon(colour: str) -> str:
    grid = "M4 4h16v16H4zM4 9.5h16M4 15h16M10 9.5V20"
    picture = f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="none" stroke="{colour}"
        stroke-width="2" stroke-linejoin="round"><path d="{grid}"/></svg>"""
    return f"data:image/svg+xml,{quote(picture)}"


class LancePlugin(AirflowPlugin):
    name = "lance"
    fastapi_apps = [{"name": "Lance run reports", "app": _LazyApp(), "url_prefix": URL_PREFIX}]  # noqa: RUF012
    operator_extra_links = [_ReportOfEachTry(), _TableOfEachTask()]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        {
            "name": "Lance tables",
            # Without the host, because the frame must have the origin of the page around it.
            "href": urlsplit(AirflowLinks().tables()).path,
            "url_route": "lance-tables",
            "destination": "nav",
            "nav_top_level": True,
            "icon": _icon("#1c2330"),
            "icon_dark_mode": _icon("#e7eaf0"),
        }
    ]

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        masker = _secrets_masker()
        masker.sensitive_variables_fields = sorted({*masker.sensitive_variables_fields, *_SECRET_NAMES})
