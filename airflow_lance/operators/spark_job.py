"""Submitting the bundled app, at most once per run."""

import contextlib
from typing import TYPE_CHECKING, Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException

from airflow_lance.hooks import LanceHook
from airflow_lance.operators.base import LanceOperator
from airflow_lance.spark_hook import LateFetchSubmitHook, require_spark_connection
from airflow_lance.submission import Submission, prepare
from lance_late_fetch.errors import STORE_ERRORS
from lance_late_fetch.handover import failure_path
from lance_late_fetch.job import Credentials, Job
from lance_late_fetch.location import Location
from lance_late_fetch.receipt import Receipt

if TYPE_CHECKING:
    from lance_late_fetch.storage.ledger import Ledger


class LanceSparkJobOperator(LanceOperator, SparkSubmitOperator):
    """The base of the operators that publish through Spark."""

    template_fields = SparkSubmitOperator.template_fields
    _submission: Submission

    def __init__(
        self, *, name: str = "airflow-lance {{ ti.dag_id }}.{{ ti.task_id }}", **kwargs: Any
    ) -> None:
        if kwargs.get("application"):
            raise ValueError("This operator submits its own app, so it takes no `application`.")
        super().__init__(name=name, **kwargs)

    def publish_once(self, context: Context, job: Job, target: Location) -> Receipt:
        """The target alone tells whether a run has happened: exit codes and output can be lost."""
        from lance_late_fetch.storage import tables
        from lance_late_fetch.storage.ledger import Ledger

        ledger = Ledger(target)
        receipt = ledger.receipt_of(job.attempt.run_key)
        if receipt is not None:
            self.log.info(
                "Try %s of this run has already published, so Spark is not started.", receipt.try_number
            )
        else:
            require_spark_connection(self._conn_id)
            locations = {
                name: LanceHook(pin.conn_id).location(pin.uri) for name, pin in job.query.pins.items()
            }
            for name, pin in job.query.pins.items():
                tables.open_pinned(pin, locations[name])  # a vanished version needs no cluster to tell
            credentials = Credentials(
                {name: found.options for name, found in locations.items()}, target.options
            )
            with prepare(job, credentials) as self._submission:
                receipt = self._submit(context, job, ledger)
        self.log.info("%s", receipt.summary())
        return receipt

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
            raise
        if receipt := ledger.receipt_of(run_key):
            return receipt
        hook = self._hook
        if not isinstance(hook, LateFetchSubmitHook):
            raise lost_track or AssertionError("The job was never submitted")
        if hook.driver_is_remote:
            if failure := ledger.get(failure_path(run_key)):
                self._submission.reported["failure"] = failure
                with contextlib.suppress(*STORE_ERRORS):
                    ledger.files.delete_file(failure_path(run_key))
            elif lost_track:
                raise lost_track
            elif store := context.get("task_state_store"):
                # Otherwise each retry would find this "successful" job again, and submit nothing.
                store.delete(self.external_id_key)
                store.delete(self._K8S_DRIVER_STATUS_KEY)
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
