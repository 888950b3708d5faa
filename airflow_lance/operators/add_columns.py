"""Adds or refreshes columns of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from airflow_lance import arguments, templated
from airflow_lance.operators.spark_job import LanceSparkJobOperator, pinned_uri
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import AddColumns
from lance_late_fetch.spec.query import names, rows_for_new_columns
from lance_late_fetch.user_code import checked_name


class LanceAddColumnsOperator(LanceSparkJobOperator):
    """Computes columns for some rows of a table, on Spark, without rewriting its other columns.

    Takes the arguments of SparkSubmitOperator too, except `application`. Returns the receipt.

    :param source: The output of a LanceSnapshotOperator. Its table is written too. (templated)
    :param transform: A "module:function" or "module:Class" that returns one row for each in its Arrow batch.
    :param where: A Spark SQL condition that chooses the rows. The default is all of them. (templated)
    :param parameters: Values for the `:name` markers in `where`. (templated)
    :param read_columns: The columns that the transform gets. The default is all of them.
    :param checks: What must hold of the new columns before they are published. (templated)
    """

    template_fields: Sequence[str] = (
        *("source", "where", "parameters", "checks"),
        *LanceSparkJobOperator.template_fields,
    )

    def __init__(
        self,
        *,
        source: Any,
        transform: str,
        where: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        read_columns: Sequence[str] = (),
        checks: Checks | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        arguments.require_pin(source, "The source")
        arguments.require_kinds(where=where, parameters=parameters, checks=checks)
        self.source = source
        with arguments.while_parsing():
            self.transform = checked_name(transform, "transform")
        self.where = where
        self.parameters = parameters
        self.read_columns = list(names(read_columns))
        self.checks = checks
        self.declare_tables(kwargs, reads=[pinned_uri(source)], writes=[pinned_uri(source)])

    def build_job(self, context: Context) -> Job:
        pin = templated.pin(self.source, "the source")
        query = rows_for_new_columns(
            pin,
            self.where,
            self.read_columns,
            self.transform,
            templated.mapping(self.parameters, "parameters"),
            self.trust_indexes,
        )
        return Job(query, Target(pin.table, AddColumns(), self.checks and self.checks.rendered()))
