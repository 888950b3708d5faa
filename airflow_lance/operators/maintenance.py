"""Looks after a table."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from airflow.sdk import Context

from airflow_lance.hooks import options_of
from airflow_lance.operators.for_a_verb import LanceVerbOperator
from airflow_lance.operators.recording import LanceRecordingOperator, options_of_any
from airflow_lance.report import kept
from airflow_lance.report.summary import Look
from lance_late_fetch import verbs


class LanceMaintenanceOperator(LanceVerbOperator, LanceRecordingOperator):
    """It runs on the Airflow worker, changes no row, and returns what it did. `keep_versions_for=None` keeps all."""

    verb = verbs.Maintain

    def declare(self, given: Mapping[str, Any]) -> None:
        # An outlet would start DAGs though no row has changed.
        self.declare_tables(given, reads=self.tables(verbs.Kind.TABLE))

    def execute(self, context: Context) -> dict[str, Any]:
        from lance_late_fetch.freshness.for_a_job import SECONDS_AFTER_A_RUN
        from lance_late_fetch.freshness.now import status_now
        from lance_late_fetch.table.store import Store

        with self.telling_failure():
            verb: verbs.Maintain = self.rendered_verb(context)
            self.link_table(context, verb.uri.uri)
            done = verb.run(options_of)
        with self.recording():
            store = Store(verb.uri, options_of(verb.uri))
            kept.keep_table(
                status_now(store, (), options_of_any, SECONDS_AFTER_A_RUN), Look.MAINTENANCE, context
            )
        self.log.info("%s", done.summary())
        return asdict(done)
