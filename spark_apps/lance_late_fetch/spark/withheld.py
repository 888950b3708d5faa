"""Keeps a delete's condition out of logs and errors. Its values are often what must be erased."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from lance_late_fetch.errors import ComputeAgain, JobError, LateFetchError, TransientError
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import redact

#: Spark's own logs quote queries and plans.
SILENT = {
    "spark.log.level": "OFF",
    "spark.executor.syncLogLevel.enabled": "true",
    "spark.eventLog.enabled": "false",
    "spark.ui.enabled": "false",
}

_LITERAL = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|(\d+)""")
_SHORTEST_VALUE = 3
_FROM_SPARK = ("Spark cannot run the query.", "The Spark job failed:", "A Python worker failed:")
_ERROR_CLASS = re.compile(r"(?:query\.|failed:|failure:|Exception:)\s+(\[[A-Z_.]+\])")
_SUGGESTION = re.compile(r"Did you mean one of the following\? \[[^]]*\]")


@contextmanager
def withholding_values(query: Query) -> Iterator[None]:
    """Takes what could quote a delete's condition out of an error. Any other query's errors pass."""
    try:
        yield
    except Exception as error:
        if query.where is None or isinstance(error, ComputeAgain):
            raise
        kind = JobError if isinstance(error, JobError) else TransientError
        raise kind(_message(error, query)) from None


def _message(error: Exception, query: Query) -> str:
    text = str(error)
    if isinstance(error, LateFetchError) and not text.startswith(_FROM_SPARK):
        values = ["".join(parts) for parts in _LITERAL.findall(query.where or "")]
        values += [
            str(each)
            for given in query.parameters.values()
            for each in (given if isinstance(given, list) else [given])
        ]
        return redact(text, [value for value in values if len(value) >= _SHORTEST_VALUE])
    known = [*_ERROR_CLASS.findall(text)[:1], *_SUGGESTION.findall(text)[:1]]
    return (
        f"{' '.join(['Spark cannot run the delete', *known])}. Its message is withheld, because it may quote "
        "the condition. To see it, try the condition in a SELECT with `airflow-lance explain`."
    )
