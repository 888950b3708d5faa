"""Fills the pages' templates. A page loads nothing, and all that it is given stays text."""

import base64
import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, Protocol

from jinja2 import Environment, PackageLoader, StrictUndefined

from lance_late_fetch.spec.receipt import author_label, sources_label
from lance_late_fetch.spec.status import Run
from lance_late_fetch.spec.values import counted, partition_label, partitions_label, size_text

#: The one script, and only on a page that Airflow serves. Its UI keeps the viewer's choice of theme there.
_FOLLOW_THEME = (
    "const follow = () => { document.documentElement.dataset.theme = localStorage.theme || '' };"
    "follow(); addEventListener('storage', follow)"
)


class Links(Protocol):
    """The addresses in Airflow, which `link.AirflowLinks` knows."""

    def tables(self) -> str: ...

    def table(self, key: str) -> str: ...

    def table_of(self, run: Mapping[str, Any], uri: object) -> str | None: ...

    def report(self, run: Mapping[str, Any], try_number: int) -> str | None: ...

    def dag(self, run: Mapping[str, Any]) -> str | None: ...

    def dag_run(self, run: Mapping[str, Any]) -> str | None: ...

    def task(self, run: Mapping[str, Any], try_number: int | None = None) -> str | None: ...


def content_policy(*, is_served: bool) -> str:
    digest = base64.b64encode(hashlib.sha256(_FOLLOW_THEME.encode()).digest()).decode()
    return "default-src 'none'; style-src 'unsafe-inline'" + f"; script-src 'sha256-{digest}'" * is_served


def fill(template: str, links: Links | None, **values: Any) -> str:
    """A page that is a file has no `links`."""
    policy = content_policy(is_served=links is not None)
    page = _templates().get_template(template)
    return page.render(links=links, policy=policy, script=_FOLLOW_THEME, **values)


def age_of(moment: str) -> timedelta:
    return datetime.now(UTC) - datetime.fromisoformat(moment)


def _ago(moment: str) -> str:
    age = age_of(moment)
    for unit in ("day", "hour", "minute"):
        count = age // timedelta(**{f"{unit}s": 1})
        if count >= 1:
            return f"{counted(count, unit)} ago"
    return "just now"


def _author(run: Run) -> str:
    return author_label(run.run, run.try_number)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    if minutes < 120:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "size": size_text,
        "number": "{:,}".format,
        "counted": counted,
        "labels": partitions_label,
        "label": partition_label,
        "inputs": sources_label,
        "author": _author,
        "ago": _ago,
        "duration": _duration,
        "moment": lambda text: f"{datetime.fromisoformat(text):%Y-%m-%d %H:%M:%S %Z}",
    }
    return templates
