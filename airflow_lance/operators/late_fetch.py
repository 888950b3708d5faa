"""Runs a query on pinned tables, and publishes its result."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from airflow_lance import arguments, templated
from airflow_lance.operators.query import LanceQueryOperator
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import parse_mode
from lance_late_fetch.spec.query import names


class LanceLateFetchSparkOperator(LanceQueryOperator):
    """Runs one Spark SQL query with its heavy columns fetched late, and publishes the result exactly once.

    Takes the arguments of LanceQueryOperator too. Name exactly one way to write. Returns the receipt.

    :param replace_partition: Replaces the target's rows that have these column values. Name an empty string
        as `Exactly("")`, and null as `Exactly(None)`. (templated)
    :param dynamic_partitions: Replaces the partitions, by these columns, that the result has rows for.
    :param overwrite: Replaces all the target's rows. (templated)
    :param incremental: Adds the result for the rows of a source that is pinned with `since`, unless the target
        has it already. (templated)
    :param series: Tells apart several jobs that add increments to one target. After an overwrite, this
        series goes on from the version that was read. (templated)
    """

    template_fields: Sequence[str] = (
        *("replace_partition", "overwrite", "incremental", "series"),
        *LanceQueryOperator.template_fields,
    )

    def __init__(
        self,
        *,
        replace_partition: Mapping[str, Any] | None = None,
        dynamic_partitions: Sequence[str] = (),
        overwrite: bool | str = False,
        incremental: bool | str = False,
        series: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        arguments.require_kinds(replace_partition=replace_partition)
        ways = (bool(replace_partition), bool(dynamic_partitions), overwrite, incremental)
        if all(isinstance(way, bool) for way in ways) and ways.count(True) != 1:
            raise ValueError(
                "Name exactly one way to write: replace_partition={...}, dynamic_partitions=[...], "
                "overwrite=True or incremental=True."
            )
        self.replace_partition = replace_partition
        self.dynamic_partitions = list(names(dynamic_partitions or ()))
        self.overwrite = overwrite
        self.incremental = incremental
        self.series = series

    def build_job(self, context: Context) -> Job:
        mode = parse_mode(
            templated.mapping(self.replace_partition, "replace_partition"),
            templated.flag(self.overwrite, "overwrite"),
            templated.flag(self.incremental, "incremental"),
            None if templated.is_unset(self.series) else str(self.series),
            self.dynamic_partitions,
            **self.write_options(),
        )
        return Job(self.query(), self.target(mode))
