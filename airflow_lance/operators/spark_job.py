"""The base of the operators that publish through Spark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException, AirflowSkipException
from airflow.sdk.log import mask_secret, redact  # type: ignore[attr-defined]

from airflow_lance import assets, templated
from airflow_lance.attempts import attempt_for
from airflow_lance.hooks import LanceHook
from airflow_lance.launchers.airflow_hook import LateFetchSubmitHook, require_spark_connection
from airflow_lance.launchers.settings import settings_hash
from airflow_lance.launchers.submission import Submission, submission_of
from airflow_lance.lineage import Described, Lineage, described
from airflow_lance.operators.base import LanceOperator
from airflow_lance.report.advice import advice
from airflow_lance.report.contents import Outcome, gather
from airflow_lance.report.link import RunReportLink, keep
from lance_late_fetch.driver_protocol import error_from_json
from lance_late_fetch.errors import LateFetchError, brief
from lance_late_fetch.spec.backfill import Backfilled
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.query import Parquet, Query, names
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.secrets import Credentials

_LAST_SUCCESS = "lance_last_successful_try"


class LanceSparkJobOperator(LanceOperator, SparkSubmitOperator):
    """Hands a job to the engine's runner, and is its launcher.

    :param trust_indexes: The scalar indexes that scans may use, as `ds_idx` or `crawl.ds_idx`.
    """

    template_fields = SparkSubmitOperator.template_fields
    operator_extra_links = (RunReportLink(),)
    has_report = False
    _submission: Submission

    def __init__(
        self,
        *,
        trust_indexes: Sequence[str] = (),
        name: str = "airflow-lance {{ ti.dag_id }}.{{ ti.task_id }}",
        **kwargs: Any,
    ) -> None:
        if kwargs.get("application"):
            raise ValueError("This operator submits its own app, so it takes no `application`.")
        super().__init__(name=name, **kwargs)
        self.trust_indexes = list(names(trust_indexes))

    def build_job(self, context: Context) -> Job:
        """Returns the job that the rendered arguments describe."""
        raise NotImplementedError

    def execute(self, context: Context) -> dict[str, Any]:  # type: ignore[override]
        with templated.failing_at_once():
            job = self.build_job(context)
            query = replace(job.query, has_secrets=_mask_secrets(job.query))
            attempt = attempt_for(context, self.retries, query, job.target)
            settings = settings_hash(self.conf or {}, self.properties_file)
            return self._publish(context, replace(job, query=query, attempt=attempt, settings=settings))

    def _publish(self, context: Context, job: Job) -> dict[str, Any]:
        from lance_late_fetch import runner

        query, target = job.query, job.target
        store = LanceHook(target.table.conn_id).store(target.table.uri)
        sources = {name: LanceHook(pin.conn_id).store(pin.uri) for name, pin in query.pins.items()}
        credentials = Credentials({name: source.options for name, source in sources.items()}, store.options)
        inputs = described((pin, sources[name]) for name, pin in query.pins.items())
        inputs += [Described(source.uri) for source in query.sources.values() if isinstance(source, Parquet)]
        self.lineage = Lineage(inputs)
        try:
            outcome = runner.run(job, credentials, _InTask(self, context))
        except LateFetchError as error:
            self._keep_report(context, job, credentials, error)
            raise
        if outcome is None:
            raise AirflowSkipException(job.why_nothing_ran)
        self.log.info("%s", outcome.summary())
        receipts = _unannounced(context, outcome) if isinstance(outcome, Backfilled) else [outcome]
        assets.announce(
            context, self.outlets, store.uri, receipts, is_backfill=isinstance(outcome, Backfilled)
        )
        last = sorted(receipts, key=lambda receipt: receipt.target_version or 0)[-1:]
        published = [
            Pin(store.uri, each.target_version or 0, commit_id=each.target_commit_id) for each in last
        ]
        self.lineage = Lineage(inputs, described((pin, store) for pin in published))
        self._keep_report(context, job, credentials, outcome)
        return outcome.to_json()

    def _keep_report(self, context: Context, job: Job, credentials: Credentials, outcome: Outcome) -> None:
        try:
            report = gather(job, credentials, outcome)
            for line in advice(report):
                self.log.warning("Advice: %s", line)
            keep(report, context["ti"])
            self.has_report = True
        except Exception as error:  # noqa: BLE001  Nothing about a report may change how the run ends.
            self.log.warning("This run has no report: %s", brief(error))

    def submit(self, context: Context, job: Job, credentials: Credentials) -> None:
        """Starts the bundled app through SparkSubmitOperator, and waits for it."""
        require_spark_connection(self._conn_id)
        # `durable` may reconnect to the job of an earlier try, but never to one from before a clear.
        self.external_id_key = f"{SparkSubmitOperator.external_id_key}:{job.attempt.run_key}"
        self._K8S_DRIVER_STATUS_KEY = f"{SparkSubmitOperator._K8S_DRIVER_STATUS_KEY}:{job.attempt.run_key}"
        with submission_of({"jobs": [job.to_json()]}, credentials, job.size) as self._submission:
            self.application, self._hook = str(self._submission.application), None
            try:
                SparkSubmitOperator.execute(self, context)
            except (AirflowException, RuntimeError) as error:
                raise self._left_by_the_driver(job, credentials) or self._from_the_output(error) from None
            except BaseException:  # a timeout, or a signal
                self.on_kill()
                if isinstance(self._hook, LateFetchSubmitHook):
                    self._hook.log_held_back_output()
                raise
        if failure := self._left_by_the_driver(job, credentials):
            raise failure
        if store := context.get("task_state_store"):
            # If the job has left no commit, a retry must submit anew, and not find this "successful" job again.
            store.delete(self.external_id_key)
            store.delete(self._K8S_DRIVER_STATUS_KEY)

    def _left_by_the_driver(self, job: Job, credentials: Credentials) -> LateFetchError | None:
        """Returns the error that a driver on the cluster has left in the target."""
        from lance_late_fetch.table import layout
        from lance_late_fetch.table.store import Store

        if not (isinstance(self._hook, LateFetchSubmitHook) and self._hook.driver_is_remote):
            return None
        failure = Store(job.target.table, credentials.target).take_json(layout.failure(job.attempt.run_key))
        return None if failure is None else error_from_json(failure)

    def _from_the_output(self, error: Exception) -> Exception:
        """Returns what a local driver's output says about its failure, or else Airflow's own error."""
        hook = self._hook
        if not isinstance(hook, LateFetchSubmitHook) or hook.driver_is_remote:
            return error
        hook.log_held_back_output()
        return error if hook.exit_code is None else self._submission.failure(hook.exit_code)

    def _get_hook(self) -> LateFetchSubmitHook:
        hook = LateFetchSubmitHook.extending(super()._get_hook(), self._submission)
        if hook._is_yarn_cluster_mode and not self._yarn_track_via_rm_api:
            self.durable = False  # it cannot reconnect there, and a second job does no harm
        return hook

    def on_kill(self) -> None:
        if self._hook is not None:
            super().on_kill()


@dataclass(frozen=True)
class _InTask:
    """The launcher of one try of a task."""

    operator: LanceSparkJobOperator
    context: Context

    def launch(self, job: Job, credentials: Credentials) -> None:
        self.operator.submit(self.context, job, credentials)


def pinned_uri(source: object) -> object:
    """Returns the URI that a source will have, as far as it is known while the DAG is parsed."""
    if isinstance(source, Mapping):
        return source.get("uri")
    task = getattr(source, "operator", None)
    return getattr(task, "uri", None) if isinstance(task, LanceOperator) else None


def _unannounced(context: Context, outcome: Backfilled) -> list[Receipt]:
    """Returns a backfill's receipts, with those of tries that failed before a clear and so emitted no event."""
    store = context.get("task_state_store")
    announced = store.get(_LAST_SUCCESS) if store is not None else None
    if store is not None:
        store.set(_LAST_SUCCESS, context["ti"].try_number)
    earlier = [
        each
        for each in outcome.before_a_clear
        if not isinstance(announced, int) or each.try_number > announced
    ]
    return [*earlier, *outcome.receipts]


def _mask_secrets(query: Query) -> bool:
    """Masks each secret parameter also as filters and errors quote it. Returns whether the query has a secret."""
    has_secrets = redact(query.sql) != query.sql
    for name, value in query.parameters.items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and redact(text, name) != text:
                mask_secret([text, text.replace("'", "''"), repr(text)[1:-1]])
                has_secrets = True
    return has_secrets
