"""Submitting the bundled app, at most once per run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException, AirflowSkipException
from airflow.sdk.log import mask_secret, redact  # type: ignore[attr-defined]

from airflow_lance import assets
from airflow_lance.hooks import LanceHook
from airflow_lance.launchers.spark_hook import LateFetchSubmitHook, require_spark_connection
from airflow_lance.launchers.submission import Submission, prepare
from airflow_lance.lineage import Described, Lineage, described
from airflow_lance.operators.base import LanceOperator
from airflow_lance.report.advice import advice
from airflow_lance.report.contents import gather
from airflow_lance.report.link import RunReportLink, keep
from lance_late_fetch.driver_protocol import failure_path
from lance_late_fetch.errors import LateFetchError, brief
from lance_late_fetch.spec.job import Credentials, Job, Parquet, Value
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location

if TYPE_CHECKING:
    from lance_late_fetch.commit.receipt_log import Ledger


class LanceSparkJobOperator(LanceOperator, SparkSubmitOperator):
    """The base of the operators that publish through Spark."""

    template_fields = SparkSubmitOperator.template_fields
    operator_extra_links = (RunReportLink(),)
    has_report = False
    _submission: Submission

    def __init__(
        self, *, name: str = "airflow-lance {{ ti.dag_id }}.{{ ti.task_id }}", **kwargs: Any
    ) -> None:
        if kwargs.get("application"):
            raise ValueError("This operator submits its own app, so it takes no `application`.")
        super().__init__(name=name, **kwargs)

    def publish_once(self, context: Context, job: Job, target: Location) -> Receipt:
        """The target alone tells whether a run has happened: exit codes and output can be lost."""
        from lance_late_fetch.commit.receipt_log import Ledger

        _mask_as_quoted(job.query.parameters)
        ledger = Ledger(target)
        receipt = ledger.receipt_of(job.attempt.run_key)
        sources = {name: LanceHook(pin.conn_id).location(pin.uri) for name, pin in job.query.pins.items()}
        inputs = described((pin, sources[name]) for name, pin in job.query.pins.items())
        inputs += [
            Described(source.uri) for source in job.query.sources.values() if isinstance(source, Parquet)
        ]
        self.lineage = Lineage(inputs)
        if receipt is not None:
            self.log.info(
                "Try %s of this run has already published, so Spark is not started.", receipt.try_number
            )
        else:
            try:
                require_spark_connection(self._conn_id)
                job = _narrowed(job, sources, target)
                credentials = Credentials(
                    {name: found.options for name, found in sources.items()}, target.options
                )
                with prepare(job, credentials) as self._submission:
                    receipt = self._submit(context, job, ledger)
            except LateFetchError as error:
                self._keep_report(context, job, target, error)
                raise
        self.log.info("%s", receipt.summary())
        assets.announce(context, self.outlets, receipt)
        published = Pin(target.uri, receipt.target_version or 0, commit_id=receipt.target_commit_id)
        self.lineage = Lineage(inputs, described([(published, target)]))
        self._keep_report(context, job, target, receipt)
        return receipt

    def _keep_report(
        self, context: Context, job: Job, target: Location, outcome: Receipt | LateFetchError
    ) -> None:
        try:
            report = gather(job, target, outcome)
            for line in advice(report):
                self.log.warning("Advice: %s", line)
            keep(report, context["ti"])
            self.has_report = True
        except Exception as error:  # noqa: BLE001  Nothing about a report may change how the run ends.
            self.log.warning("This run has no report: %s", brief(error))

    def _submit(self, context: Context, job: Job, ledger: "Ledger") -> Receipt:
        run_key = job.attempt.run_key
        # `durable` may reconnect to the job of an earlier try, but never to one from before a clear.
        self.external_id_key = f"{SparkSubmitOperator.external_id_key}:{run_key}"
        self._K8S_DRIVER_STATUS_KEY = f"{SparkSubmitOperator._K8S_DRIVER_STATUS_KEY}:{run_key}"
        self.application, self._hook = str(self._submission.application), None
        lost_track: Exception | None = None
        try:
            SparkSubmitOperator.execute(self, context)
        except (AirflowException, RuntimeError) as error:
            lost_track = error
        except BaseException:  # a timeout, or a signal
            self.on_kill()
            if isinstance(self._hook, LateFetchSubmitHook):
                self._hook.log_held_back_output()
            raise
        if receipt := ledger.receipt_of(run_key):
            return receipt
        hook = self._hook
        if not isinstance(hook, LateFetchSubmitHook):
            raise lost_track or AssertionError("The job was never submitted")
        if hook.driver_is_remote:
            if failure := ledger.take(failure_path(run_key)):
                self._submission.reported["failure"] = failure
            elif lost_track:
                raise lost_track
            elif store := context.get("task_state_store"):
                # Otherwise each retry would find this "successful" job again, and submit nothing.
                store.delete(self.external_id_key)
                store.delete(self._K8S_DRIVER_STATUS_KEY)
        else:
            hook.log_held_back_output()
        if lost_track and hook.exit_code is None and not hook.driver_is_remote:
            raise lost_track
        raise self._submission.failure(hook.exit_code if lost_track else 0)

    def _get_hook(self) -> LateFetchSubmitHook:
        hook = LateFetchSubmitHook.extending(super()._get_hook(), self._submission)
        if hook._is_yarn_cluster_mode and not self._yarn_track_via_rm_api:
            self.durable = False  # it cannot reconnect there, and a second job does no harm
        return hook

    def on_kill(self) -> None:
        if self._hook is not None:
            super().on_kill()


def pinned_uri(source: object) -> object:
    """The URI that a source will have, as far as it is known while the DAG is parsed."""
    if isinstance(source, Mapping):
        return source.get("uri")
    task = getattr(source, "operator", None)
    return getattr(task, "uri", None) if isinstance(task, LanceOperator) else None


def _mask_as_quoted(parameters: Mapping[str, Value]) -> None:
    """A secret parameter shows again, quoted, in the plan's filters, in errors and in the report."""
    for name, value in parameters.items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and redact(text, name) != text:
                mask_secret([text, text.replace("'", "''"), repr(text)[1:-1]])


def _narrowed(job: Job, sources: Mapping[str, Location], target: Location) -> Job:
    from lance_late_fetch.modes.increment import next_increment
    from lance_late_fetch.table import pins as tables

    for name, pin in job.query.pins.items():
        tables.open_pinned(pin, sources[name])  # a vanished version needs no cluster to tell
    if not job.is_incremental:
        return job
    (name,) = job.query.increments
    if narrowed := next_increment(job, sources[name], target):
        return narrowed
    raise AirflowSkipException(f"{name} has no rows that {target.uri} lacks.")
