"""Runs a query on pinned tables, and publishes its result."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from airflow_lance import templated
from airflow_lance.operators.spark_job import LanceSparkJobOperator, pinned_uri
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Target
from lance_late_fetch.spec.modes import parse_mode
from lance_late_fetch.spec.query import Query, names
from lance_late_fetch.spec.table import TableRef, clean_uri


class LanceLateFetchSparkOperator(LanceSparkJobOperator):
    """Runs one Spark SQL query with its heavy columns fetched late, and publishes the result exactly once.

    Takes the arguments of SparkSubmitOperator too, except `application`. Returns the receipt.

    :param sources: The query's table names, each with the output of a LanceSnapshotOperator, or with a
        URI that ends in `.parquet`. (templated)
    :param sql: One query, or the path of a `.sql` file. (templated)
    :param job: In place of `sql`, a "module:function" that gets the sources and parameters as keywords,
        and returns a DataFrame.
    :param transform: A "module:function" or "module:Class" that is run on each Arrow batch of the result.
    :param checks: What must hold before the result is published. (templated)
    :param parameters: Values for the query's `:name` markers. Spark binds them. (templated)
    :param target_uri: The table to write. It is created if missing. (templated)
    :param target_conn_id: Its connection. Local paths need none. (templated)
    :param replace_partition: Replaces the target's rows that have these column values. Name an empty string
        as `Exactly("")`, and null as `Exactly(None)`. (templated)
    :param overwrite: Replaces all the target's rows. (templated)
    :param incremental: Adds the result for the rows of a source that is pinned with `since`, unless the target
        has it already. Name one of this, `replace_partition` and `overwrite`. (templated)
    :param series: Tells apart several jobs that add increments to one target. After an overwrite, this
        series goes on from the version that was read. (templated)
    :param allow_empty: Lets an empty result remove rows. (templated)
    :param merge_schema: Adds the result's new columns to the target. (templated)
    :param require_late: Columns, as `html` or `crawl.html`, that fail the run if they would be shuffled.
    """

    template_fields: Sequence[str] = (
        *("sources", "sql", "parameters", "target_uri", "target_conn_id"),
        *("replace_partition", "overwrite", "incremental", "series", "allow_empty", "merge_schema", "checks"),
        *LanceSparkJobOperator.template_fields,
    )
    template_ext: Sequence[str] = (".sql",)
    template_fields_renderers = {"sql": "sql", "sources": "json", "parameters": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        sources: Mapping[str, Any],
        target_uri: str,
        sql: str | None = None,
        job: str | None = None,
        transform: str | None = None,
        checks: Checks | None = None,
        parameters: Mapping[str, Any] | None = None,
        target_conn_id: str | None = None,
        replace_partition: Mapping[str, Any] | None = None,
        overwrite: bool | str = False,
        incremental: bool | str = False,
        series: str | None = None,
        allow_empty: bool | str = False,
        merge_schema: bool | str = False,
        require_late: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        # What no template can change is refused while the DAG is parsed.
        ways = (bool(replace_partition), overwrite, incremental)
        if all(isinstance(way, bool) for way in ways) and ways.count(True) != 1:
            raise ValueError(
                "Name exactly one way to write: replace_partition={...}, overwrite=True or incremental=True."
            )
        for name, source in sources.items() if isinstance(sources, Mapping) else ():
            templated.require_pin_or_template(source, f"Source {name!r}")
        if (sql is None) == (job is None):
            raise ValueError("Give exactly one of sql and job.")
        self.sources = sources
        self.sql = sql
        self.job = job
        self.transform = transform
        self.checks = checks
        self.parameters = parameters
        self.target_uri = target_uri
        self.target_conn_id = target_conn_id
        self.replace_partition = replace_partition
        self.overwrite = overwrite
        self.incremental = incremental
        self.series = series
        self.allow_empty = allow_empty
        self.merge_schema = merge_schema
        self.require_late = list(names(require_late))
        pinned = sources.values() if isinstance(sources, Mapping) else ()
        self.declare_tables(kwargs, reads=map(pinned_uri, pinned), writes=[target_uri])

    def execute(self, context: Context) -> dict[str, Any]:  # type: ignore[override]
        with templated.failing_at_once():
            query = Query(
                {name: templated.source(source, f"source {name!r}") for name, source in self.sources.items()},
                self.sql,
                self.parameters or {},
                tuple(self.require_late),
                self.job,
                self.transform,
                tuple(self.trust_indexes),
            )
            mode = parse_mode(
                self.replace_partition,
                templated.flag(self.overwrite, "overwrite"),
                templated.flag(self.incremental, "incremental"),
                None if templated.is_unset(self.series) else str(self.series),
                allow_empty=templated.flag(self.allow_empty, "allow_empty"),
                merge_schema=templated.flag(self.merge_schema, "merge_schema"),
            )
            table = TableRef(clean_uri(self.target_uri), self.target_conn_id or None)
            return self.publish_once(
                context, query, Target(table, mode, self.checks and self.checks.rendered())
            )
