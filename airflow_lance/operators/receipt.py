"""The last task of a job that another operator submits."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import Context, TriggerRule
from airflow.sdk.exceptions import AirflowSkipException

from airflow_lance import templated
from airflow_lance.hooks import LanceHook, options_of
from airflow_lance.launchers.bundle import NOT_KEPT_FOR_A_RETRY, delete_bundle
from airflow_lance.operators.publishing import LancePublishingOperator
from airflow_lance.operators.spark_job import LanceSparkJobOperator
from lance_late_fetch.errors import JobError, LateFetchError
from lance_late_fetch.spec.job import PreparedJob


class LanceReceiptOperator(LancePublishingOperator):
    """Reads a staged job's receipt from its target, and fails if there is none. Put it after the submitter.

    It emits the asset event, keeps the report, deletes the bundle, and returns the receipt.

    :param bundle: The output of a task that has a `staging_uri`. (templated)
    :param trigger_rule: By default it also runs if the submitter has failed, since only the target tells the truth.
    """

    template_fields: Sequence[str] = ("bundle",)

    def __init__(self, *, bundle: Any, trigger_rule: str = TriggerRule.NONE_SKIPPED, **kwargs: Any) -> None:
        super().__init__(trigger_rule=trigger_rule, **kwargs)
        self.bundle = bundle
        staging = getattr(bundle, "operator", None)
        if staging is not None and not staging.is_mapped:
            if not (isinstance(staging, LanceSparkJobOperator) and staging.staging_uri):
                raise ValueError(f"Task {staging.task_id!r} stages no job. Give it a staging_uri.")
            self.declare_tables(kwargs, reads=[], writes=staging.written_later)

    def execute(self, context: Context) -> dict[str, Any]:
        from lance_late_fetch.runner import Runner

        with self.reporting_failure(context) as this:
            this.may_have_launched = True
            bundle = self._rendered_bundle()
            prepared = PreparedJob.from_json(bundle["job"])
            this.pinned_by = bundle.get("pinned_by", {})
            self.link_table(context, prepared.target.table.uri, this.pinned_by)
            this.runner = Runner(prepared.job, prepared.job.credentials(options_of))
            this.rerun = bundle["rerun"]
            this.notes = bundle["notes"]
            try:
                self.describe_inputs(prepared.job, this.runner.credentials)
                result = self.conclude(this, this.runner.after_submitting(prepared))
            except LateFetchError as error:
                is_last_try = not error.retryable or context["ti"].try_number > context["ti"].max_tries
                if prepared.query.is_withheld and is_last_try:
                    self._delete(bundle)
                    self.log.warning("%s", NOT_KEPT_FOR_A_RETRY)
                raise
        self._delete(bundle)
        return result

    def _rendered_bundle(self) -> Mapping[str, Any]:
        bundle = templated.literal(self.bundle)
        if isinstance(bundle, Mapping) and "skipped" in bundle:
            raise AirflowSkipException(bundle["skipped"])
        if not isinstance(bundle, Mapping) or "job" not in bundle:
            raise JobError(
                "There is no bundle: its staging task has failed or not run. Mend and clear that task."
            )
        if "rerun" not in bundle:
            raise JobError("An earlier release has staged this bundle. Clear its staging task.")
        return bundle

    def _delete(self, bundle: Mapping[str, Any]) -> None:
        try:
            delete_bundle(LanceHook(bundle["conn_id"]).store(bundle["uri"]))
        except LateFetchError as error:
            self.log.warning("The bundle is left behind. %s", error)
