"""Puts one partition back."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from airflow_lance import arguments, templated
from airflow_lance.hooks import LanceHook
from airflow_lance.operators.spark_job import LanceSparkJobOperator
from lance_late_fetch.spec.job import Job, revert_job
from lance_late_fetch.spec.pin import parse_version


class LanceRevertOperator(LanceSparkJobOperator):
    """Puts one partition back as an earlier version had it, as a new run, and leaves the others alone.

    Takes the arguments of SparkSubmitOperator too, except `application`. Returns the receipt.

    :param uri: The table. (templated)
    :param partition: Its column values, as in `replace_partition`. (templated)
    :param to_version: The earlier version. (templated)
    :param lance_conn_id: The table's connection. Local paths need none. (templated)
    :param force: Lets it bring back rows that a delete has removed. (templated)
    """

    template_fields: Sequence[str] = (
        *("uri", "partition", "to_version", "lance_conn_id", "force"),
        *LanceSparkJobOperator.template_fields,
    )

    def __init__(
        self,
        *,
        uri: str,
        partition: Mapping[str, Any],
        to_version: int | str,
        lance_conn_id: str | None = None,
        force: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        arguments.require_kinds(uri=uri, partition=partition)
        self.uri = uri
        self.partition = partition
        self.to_version = to_version
        self.lance_conn_id = lance_conn_id
        self.force = force
        self.declare_tables(kwargs, reads=[], writes=[uri])

    def build_job(self, context: Context) -> Job:
        table = LanceHook(self.lance_conn_id).table(self.uri)
        partition = templated.mapping(self.partition, "partition")
        return revert_job(
            table, partition, parse_version(self.to_version), force=templated.flag(self.force, "force")
        )
