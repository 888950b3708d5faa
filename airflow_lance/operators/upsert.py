"""Replaces rows by their key."""

from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context

from airflow_lance import templated
from airflow_lance.operators.query import LanceQueryOperator
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import Upsert


class LanceUpsertOperator(LanceQueryOperator):
    """Replaces the target's rows that have the result's keys, and adds the others, in one commit.

    Takes the arguments of LanceQueryOperator too. One source may be pinned with `since`. Returns the receipt.

    :param key: The columns that tell a row. Each row of the result needs values of its own there, and no null.
    :param missing_columns: What to do if the result lacks a column of the target: "fail", "keep" the old rows'
        values, or set them to "null".
    :param series: Tells apart several jobs that upsert increments into one target. (templated)
    """

    template_fields: Sequence[str] = ("series", *LanceQueryOperator.template_fields)

    def __init__(
        self, *, key: Sequence[str], missing_columns: str = "fail", series: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        checked = Upsert(key, missing_columns)
        self.key = checked.key
        self.missing_columns = checked.missing_columns
        self.series = series

    def build_job(self, context: Context) -> Job:
        series = "" if templated.is_unset(self.series) else str(self.series)
        return Job(
            self.query(), self.target(Upsert(self.key, self.missing_columns, series, **self.write_options()))
        )
