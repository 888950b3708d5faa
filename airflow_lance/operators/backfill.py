"""Runs one query for many partitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow.sdk import Context

from airflow_lance import assets, templated
from airflow_lance.operators.query import LanceQueryOperator
from lance_late_fetch.spec.backfill import Backfill
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.modes import ReplacePartition
from lance_late_fetch.spec.partition_lists import parse_partitions
from lance_late_fetch.spec.values import Exactly


@dataclass(frozen=True)
class FromEvents:
    columns: tuple[str, ...]


def from_events(*columns: str) -> FromEvents:
    """Stands for all the partitions that the run's asset events name. With `columns`, only those columns count."""
    return FromEvents(columns)


class LanceBackfillOperator(LanceQueryOperator):
    """Runs a query once for each partition, in order and in one Spark app. Each partition is one commit.

    Takes the arguments of LanceQueryOperator too. Returns the partitions that were `published` and `skipped`.

    :param partitions: Each column's values, such as `{"ds": days(first, last)}` or `{"ds": task.output}`, or a
        list of partitions, or `from_events()`. Each value is bound as the parameter of its column's name. (templated)
    :param skip_unchanged: Leaves out the partitions that are up to date. (templated)
    """

    template_fields: Sequence[str] = ("partitions", "skip_unchanged", *LanceQueryOperator.template_fields)

    def __init__(self, *, partitions: Any, skip_unchanged: bool | str = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.partitions = partitions
        self.skip_unchanged = skip_unchanged

    def build_job(self, context: Context) -> Job:
        return Backfill(
            self.query(),
            self.target(ReplacePartition(**self.write_options())),
            partitions=parse_partitions(self._given(context)),
            skip_unchanged=templated.flag(self.skip_unchanged, "skip_unchanged"),
        )

    def _given(self, context: Context) -> object:
        given = templated.literal(self.partitions)
        if isinstance(given, FromEvents):
            return _exactly(assets.announced_partitions(context, given.columns))
        if (
            isinstance(given, Mapping) and {"published", "skipped"} <= given.keys()
        ):  # another backfill's output
            return _exactly(given["published"])
        if isinstance(given, Mapping):
            return {column: templated.literal(values) for column, values in given.items()}
        return given


def _exactly(partitions: Sequence[Mapping[str, Any]]) -> list[dict[str, Exactly]]:
    """These were published, so an empty or null value among them is meant."""
    return [{column: Exactly(value) for column, value in partition.items()} for partition in partitions]
