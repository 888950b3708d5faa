"""Refuses the arguments that no template can mend, while the DAG is parsed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

from airflow.sdk import BaseOperator, ObjectStoragePath, XComArg
from airflow.sdk.definitions.param import DagParam

from airflow_lance.templated import HOW_TO_PIN
from lance_late_fetch.errors import JobError
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.files import is_parquet

#: A templated argument's name → its type, and an example.
_KINDS: dict[str, tuple[Any, str]] = {
    "checks": (Checks | None, "Checks(min_rows=1)"),
    "parameters": (Mapping | None, "{'ds': '{{ ds }}'}"),
    "partition": (Mapping, "{'ds': '{{ ds }}'}"),
    "replace_partition": (Mapping | None, "{'ds': '{{ ds }}'}"),
    "sources": (Mapping | None, "{'crawl': pin.output}"),
    "sql": (str | None, "'SELECT * FROM crawl'"),
    "target_uri": (str | PathLike | ObjectStoragePath, "'s3://lake/best.lance'"),
    "uri": (str | PathLike | ObjectStoragePath, "'s3://lake/best.lance'"),
    "where": (str | None, "'ds = :ds'"),
}


def require_kinds(**given: object) -> None:
    for name, value in given.items():
        kind, example = _KINDS[name]
        if not (isinstance(value, kind) or _is_template(value)):
            raise ValueError(f"{name} is of type {type(value).__name__}. Give {name}={example}, for example.")


def require_sources(sources: object) -> None:
    require_kinds(sources=sources)
    if hasattr(getattr(sources, "operator", None), "from_event"):  # the output of a LanceSnapshotOperator
        raise ValueError("sources names each table for the query, as in sources={'crawl': pin.output}.")
    for name, source in sources.items() if isinstance(sources, Mapping) else ():
        require_pin(source, f"Source {name!r}")


def require_pin(value: object, name: str) -> None:
    """Refuses a URI, also one with a template after its start."""
    if isinstance(value, BaseOperator):
        raise ValueError(f"{name} is the task {value.task_id!r} itself. Give its `.output`.")
    text = str(value).strip() if isinstance(value, str | PathLike) else None
    is_uri = text is not None and ("{" not in text or (text[0] != "{" and not text.endswith("}")))
    if text is not None and is_uri and not is_parquet(text):
        raise ValueError(f"{name} is a bare URI, so a retry could read other data. {HOW_TO_PIN}")


@contextmanager
def while_parsing() -> Iterator[None]:
    """Surrounds the engine's own checks."""
    try:
        yield
    except JobError as error:
        raise ValueError(str(error)) from None


def _is_template(value: object) -> bool:
    """Airflow also calls a function, and resolves a task's output or a DAG's parameter."""
    return (
        "{" in value if isinstance(value, str) else callable(value) or isinstance(value, XComArg | DagParam)
    )
