"""The base of the operators that write a query's rows to a target."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_lance import arguments, templated
from airflow_lance.hooks import LanceHook
from airflow_lance.operators.spark_job import LanceSparkJobOperator, pinned_uri
from lance_late_fetch.spec.checks import Checks
from lance_late_fetch.spec.job import Target
from lance_late_fetch.spec.modes import Mode
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.query import Query, names
from lance_late_fetch.user_code import checked_functions, checked_name


class LanceQueryOperator(LanceSparkJobOperator):
    """Takes the arguments of SparkSubmitOperator too, except `application`.

    :param sources: The query's table names, each with the output of a LanceSnapshotOperator, with `Files(...)`,
        or with a URI that ends in `.parquet`. (templated)
    :param sql: One query, or the path of a `.sql` file. (templated)
    :param job: In place of `sql`, a "module:function" that gets the sources and parameters as keywords,
        and returns a DataFrame.
    :param functions: Python functions for the SQL to call, each as its name there → "module:function".
    :param transform: A "module:function" or "module:Class" that is run on each Arrow batch of the result.
    :param read_columns: The columns that the transform gets, if not all. What it returns takes their place.
        The others pass it by, so it must return one row for each that it gets, in the same order.
    :param checks: What must hold before the result is published. (templated)
    :param parameters: Values for the query's `:name` markers. Spark binds them. (templated)
    :param target_uri: The table to write. It is created if missing. (templated)
    :param target_conn_id: Its connection. Local paths need none. (templated)
    :param target_as: A name under which the query sees the target as it is now.
    :param new_table: How a missing target is created.
    :param allow_empty: Lets an empty result remove rows. (templated)
    :param merge_schema: Adds the result's new columns to the target. (templated)
    :param require_late: Columns, as `html` or `crawl.html`, that fail the run if they would be shuffled.
    :param code_version: Any text that changes whenever your Python code does. `skip_unchanged` needs it to
        skip such a job. (templated)
    """

    template_fields: Sequence[str] = (
        *("sources", "sql", "parameters", "target_uri", "target_conn_id"),
        *("allow_empty", "merge_schema", "checks", "code_version"),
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
        functions: Mapping[str, str] | Sequence[str] = (),
        transform: str | None = None,
        read_columns: Sequence[str] = (),
        checks: Checks | None = None,
        parameters: Mapping[str, Any] | None = None,
        target_conn_id: str | None = None,
        target_as: str | None = None,
        new_table: NewTable | None = None,
        allow_empty: bool | str = False,
        merge_schema: bool | str = False,
        require_late: Sequence[str] = (),
        code_version: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        arguments.require_sources(sources)
        arguments.require_kinds(sql=sql, target_uri=target_uri, checks=checks, parameters=parameters)
        if sources in (None, {}) and not target_as:
            raise ValueError("The job has no source. Name at least one, as in sources={'crawl': pin.output}.")
        if (sql is None) == (job is None):
            raise ValueError("Give exactly one of sql and job.")
        if callable(sql):
            raise TypeError('sql is a function. To build a DataFrame in Python, give job="module:function".')
        with arguments.while_parsing():
            self.functions = checked_functions(functions)
            self.job = job if job is None else checked_name(job, "job")
            self.transform = transform if transform is None else checked_name(transform, "transform")
        if not isinstance(new_table, NewTable | None):
            raise TypeError(f"new_table is a {type(new_table).__name__}. Give NewTable(schema=...).")
        self.sources = sources
        self.sql = sql
        self.read_columns = list(names(read_columns))
        self.checks = checks
        self.parameters = parameters
        self.target_uri = target_uri
        self.target_conn_id = target_conn_id
        self.target_as = target_as
        self.new_table = new_table
        self.allow_empty = allow_empty
        self.merge_schema = merge_schema
        self.require_late = list(names(require_late))
        self.code_version = code_version
        pinned = sources.values() if isinstance(sources, Mapping) else ()
        self.declare_tables(kwargs, reads=map(pinned_uri, pinned), writes=[target_uri])

    def query(self) -> Query:
        return Query(
            templated.sources(self.sources),
            self.sql,
            templated.mapping(self.parameters, "parameters"),
            tuple(self.require_late),
            self.job,
            self.transform,
            tuple(self.trust_indexes),
            read_columns=tuple(self.read_columns),
            target_as=self.target_as,
            code_version=None if templated.is_unset(self.code_version) else str(self.code_version),
            functions=self.functions,
        )

    def write_options(self) -> dict[str, Any]:
        """Returns the options that every mode has which writes rows."""
        return {
            "allow_empty": templated.flag(self.allow_empty, "allow_empty"),
            "merge_schema": templated.flag(self.merge_schema, "merge_schema"),
            "new_table": self.new_table,
        }

    def target(self, mode: Mode) -> Target:
        table = LanceHook(self.target_conn_id).table(self.target_uri, declare=True)
        return Target(table, mode, self.checks and self.checks.rendered())
