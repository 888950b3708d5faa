"""Deletes rows by a condition."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from airflow_lance import arguments, templated
from airflow_lance.hooks import LanceHook
from airflow_lance.operators.spark_job import LanceSparkJobOperator, pinned_uri
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Delete
from lance_late_fetch.spec.query import rows_to_delete


class LanceDeleteOperator(LanceSparkJobOperator):
    """Removes the rows that a Spark SQL condition chooses, by deletion files alone.

    Takes the arguments of SparkSubmitOperator too, except `application`. Returns the receipt. The condition and its
    parameters are written to no table, receipt, report, event or log, but Airflow keeps them as rendered fields.

    :param uri: The table. (templated)
    :param where: The condition, or the path of a `.sql` file. It sees the table as `target`. (templated)
    :param lance_conn_id: The table's connection. Local paths need none. (templated)
    :param sources: The other tables that its subqueries use, each with its pin. (templated)
    :param parameters: Values for its `:name` markers. (templated)
    :param allow_empty: Lets it remove every row. (templated)
    :param checks: `min_rows` and `max_rows` bound the rows that it removes. (templated)
    """

    template_fields: Sequence[str] = (
        *("uri", "where", "lance_conn_id", "sources", "parameters", "allow_empty", "checks"),
        *LanceSparkJobOperator.template_fields,
    )
    template_ext: Sequence[str] = (".sql",)

    def __init__(
        self,
        *,
        uri: str,
        where: str,
        lance_conn_id: str | None = None,
        sources: Mapping[str, Any] | None = None,
        parameters: Mapping[str, Any] | None = None,
        allow_empty: bool | str = False,
        checks: Checks | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        arguments.require_sources(sources)
        arguments.require_kinds(uri=uri, where=where, parameters=parameters, checks=checks)
        pinned = sources if isinstance(sources, Mapping) else {}
        self.uri = uri
        self.where = where
        self.lance_conn_id = lance_conn_id
        self.sources = sources
        self.parameters = parameters
        self.allow_empty = allow_empty
        self.checks = checks
        self.declare_tables(kwargs, reads=map(pinned_uri, pinned.values()), writes=[uri])

    def build_job(self, context: Context) -> Job:
        sources, parameters = (
            templated.sources(self.sources),
            templated.mapping(self.parameters, "parameters"),
        )
        table = LanceHook(self.lance_conn_id).table(self.uri)
        mode = Delete(templated.flag(self.allow_empty, "allow_empty"))
        return Job(
            rows_to_delete(self.where, sources, parameters, self.trust_indexes),
            Target(table, mode, self.checks and self.checks.rendered()),
        )
