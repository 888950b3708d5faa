"""Looks at a table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from airflow.sdk import Context

from airflow_lance.operators.for_a_verb import LanceVerbOperator
from airflow_lance.operators.recording import LanceRecordingOperator, options_of_any
from airflow_lance.report import kept
from airflow_lance.report.summary import Look
from lance_late_fetch import verbs
from lance_late_fetch.spec.status import TableStatus


class LanceStatusOperator(LanceVerbOperator, LanceRecordingOperator):
    """It runs on the Airflow worker, and records the table's page.

    It returns the partitions by state, each under a key of its own, such as `status.output["missing"]`.
    """

    verb = verbs.Status

    def declare(self, given: Mapping[str, Any]) -> None:
        self.multiple_outputs = True
        self.declare_tables(given, reads=self.tables(verbs.Kind.TABLE))

    def execute(self, context: Context) -> dict[str, Any]:
        with self.telling_failure():
            verb: verbs.Status = self.rendered_verb(context)
            self.link_table(context, verb.uri.uri)
            status = self._look_and_record(verb, context)
            verb.require(status)
        self.log.info("%s", " ".join([status.headline, *status.describe()]))
        return status.by_state()

    def _look_and_record(self, verb: verbs.Status, context: Context) -> TableStatus:
        try:
            status = verb.look(options_of_any)
        except Exception:
            with self.recording():
                kept.keep_table(TableStatus.unknown(verb.uri), Look.NO_STATUS, context)
            raise
        page = status
        if verb.by:  # everyone sees the page, so it keeps the partitions that runs have published
            as_published = replace(verb, by=()).look(options_of_any)
            if as_published.columns:
                page = as_published
        kept.keep_table(page, Look.STATUS, context)
        return status
