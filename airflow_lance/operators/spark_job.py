"""The base of the operators that publish through Spark."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException, AirflowSkipException
from airflow.sdk.log import mask_secret, redact  # type: ignore[attr-defined]

from airflow_lance import pinning, templated
from airflow_lance.attempts import attempt_for
from airflow_lance.hooks import LanceHook, options_of
from airflow_lance.launchers.airflow_hook import LateFetchSubmitHook, checked_deploy_mode
from airflow_lance.launchers.bundle import Bundles, carried_settings
from airflow_lance.launchers.settings import effective_settings, settings_hash
from airflow_lance.launchers.submission import Submission, submission_of
from airflow_lance.mending import rerun_words
from airflow_lance.operators.for_a_verb import LanceVerbOperator
from airflow_lance.operators.publishing import LancePublishingOperator, Try
from lance_late_fetch.driver_protocol import error_from_json
from lance_late_fetch.errors import JobError, LateFetchError, brief
from lance_late_fetch.spec.job import Job, PreparedJob
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.verbs import Kind

if TYPE_CHECKING:
    from lance_late_fetch.runner import Runner


class LanceSparkJobOperator(LanceVerbOperator, LancePublishingOperator, SparkSubmitOperator):
    """Hands a job to the engine's runner, and is its launcher.

    :param staging_uri: Stages the job in a folder below this URI, in place of running it. The task then gives
        `application`, `py_files` and `arguments` for any submitter, which a LanceReceiptOperator follows. (templated)
    :param staging_conn_id: The `lance` connection for that URI. The default is the target's. (templated)
    """

    template_fields: Sequence[str] = ("staging_uri", "staging_conn_id", *SparkSubmitOperator.template_fields)
    _submission: Submission

    def __init__(
        self,
        *,
        staging_uri: str | None = None,
        staging_conn_id: str | None = None,
        name: str = "airflow-lance {{ ti.dag_id }}.{{ ti.task_id }}",
        **kwargs: Any,
    ) -> None:
        if kwargs.get("application"):
            raise ValueError("This operator submits its own app, so it takes no `application`.")
        if isinstance(files := kwargs.get("py_files"), list | tuple | Path):
            if isinstance(files, Path):
                kwargs["py_files"] = str(files)
            else:
                kwargs["py_files"] = ",".join(map(str, files))
        super().__init__(name=name, **kwargs)
        self.staging_uri = staging_uri
        self.staging_conn_id = staging_conn_id
        #: The tables of a staged job, which its LanceReceiptOperator announces.
        self.written_later: list[object] = []

    def declare(self, given: Mapping[str, Any]) -> None:
        writes = self.tables(Kind.TARGET, Kind.TABLE, Kind.PIN)
        if self.staging_uri:
            self.written_later = writes
            writes = []
        self.declare_tables(given, reads=self.tables(Kind.SOURCES, Kind.PIN), writes=writes)

    def execute(self, context: Context) -> dict[str, Any]:  # type: ignore[override]
        from lance_late_fetch.runner import Runner

        with self.reporting_failure(context) as this:
            verb = self.rendered_verb(context)
            job = self._as_this_try(verb.to_job(), context)
            this.pinned_by = self._pinning_tasks(job)
            self.link_table(context, job.target.table.uri, this.pinned_by)
            this.runner = Runner(job, job.credentials(options_of))
            this.rerun = rerun_words(verb, job, self.conf or {}, [self.py_files or ""])
            self.describe_inputs(job, this.runner.credentials)
            this.notes = []
            if job.attempt.is_cleared:
                this.notes = _sources_that_moved_on(job, this.runner.credentials, this.pinned_by)
            for note in this.notes:
                self.log.warning("%s", note)
            if self.staging_uri is not None:
                return self._stage(this, this.runner)
            outcome = this.runner.run(_InTask(self, this))
            if outcome is None:
                raise AirflowSkipException(job.why_nothing_ran)
            return self.conclude(this, outcome)

    def _pinning_tasks(self, job: Job) -> dict[str, pinning.Tasks]:
        rendered = templated.mapping(getattr(self, "sources", None), "sources")
        only_source = getattr(self, "source", None)
        return {name: pinning.pinning_tasks(rendered.get(name, only_source)) for name in job.query.pins}

    def _as_this_try(self, job: Job, context: Context) -> Job:
        query = replace(job.query, has_secrets=_mask_secrets(job.query))
        attempt = attempt_for(context, self.retries, query, job.target)
        return replace(
            job, query=query, attempt=attempt, settings=settings_hash(self.conf or {}, self.properties_file)
        )

    def _stage(self, this: Try, runner: "Runner") -> dict[str, Any]:
        job = runner.job
        conf = carried_settings(self.conf or {})
        _require_no_secret(job, conf)
        instance = this.context["ti"]
        conn_id = self.staging_conn_id or job.target.table.conn_id
        bundles = Bundles(LanceHook(conn_id).store(self.staging_uri), str(self.staging_uri), job)
        prepared = runner.before_submitting()
        if prepared is None:
            bundles.delete_earlier()
            why = job.why_nothing_ran
            if runner.left_out_of_date:
                why = this.about_old_pins(runner.left_out_of_date)
            instance.xcom_push("return_value", {"skipped": why})
            raise AirflowSkipException(why)
        bundle = asdict(bundles.write(prepared, runner.credentials, conf, [self.py_files or ""], this.rerun))
        self.log.info("Staged the job at %s.", bundle["uri"])
        for key in ("application", "py_files", "arguments"):
            instance.xcom_push(key, bundle[key])
        record = {"job": prepared.for_the_record().to_json(), "rerun": this.rerun, "notes": this.notes}
        return bundle | record | {"conn_id": conn_id, "pinned_by": this.pinned_by}

    def submit(self, context: Context, job: PreparedJob, credentials: Credentials) -> None:
        """Starts the bundled app through SparkSubmitOperator, and waits for it."""
        settings = effective_settings(self.conf or {}, self.properties_file)
        self._deploy_mode = checked_deploy_mode(self._conn_id, self._deploy_mode, settings)
        # `durable` may reconnect to the job of an earlier try, but never to one from before a clear.
        self.external_id_key = f"{SparkSubmitOperator.external_id_key}:{job.attempt.run_key}"
        self._K8S_DRIVER_STATUS_KEY = f"{SparkSubmitOperator._K8S_DRIVER_STATUS_KEY}:{job.attempt.run_key}"
        with submission_of({"job": job.to_json()}, credentials, job.size) as self._submission:
            self.application = str(self._submission.application)
            self._hook = None
            try:
                SparkSubmitOperator.execute(self, context)
            except (AirflowException, RuntimeError) as error:
                raise self._left_by_the_driver(job, credentials) or self._from_the_output(error) from None
            except BaseException:  # a timeout, or a signal
                self.on_kill()
                if isinstance(self._hook, LateFetchSubmitHook):
                    self._hook.log_held_back_output()
                raise
        failure = self._left_by_the_driver(job, credentials)
        if failure:
            raise failure
        store = context.get("task_state_store")
        if store:
            # If the job has left no commit, a retry must submit anew, and not find this "successful" job again.
            store.delete(self.external_id_key)
            store.delete(self._K8S_DRIVER_STATUS_KEY)

    def _left_by_the_driver(self, job: PreparedJob, credentials: Credentials) -> LateFetchError | None:
        """Returns the error that a driver on the cluster has left in the target."""
        from lance_late_fetch.table import layout
        from lance_late_fetch.table.store import Store

        if not (isinstance(self._hook, LateFetchSubmitHook) and self._hook.driver_is_remote):
            return None
        failure = Store(job.target.table, credentials.target).take_json(layout.failure(job.attempt.run_key))
        if failure is None:
            return None
        return error_from_json(failure)

    def _from_the_output(self, error: Exception) -> Exception:
        """Returns what a local driver's output says about its failure, or else Airflow's own error."""
        hook = self._hook
        if not isinstance(hook, LateFetchSubmitHook) or hook.driver_is_remote:
            return error
        if hook.exit_code is None:
            cause = error
        else:
            cause = self._submission.failure(hook.exit_code)
        hook.log_held_back_output(brief(cause).splitlines()[0])
        return cause

    def _get_hook(self) -> LateFetchSubmitHook:
        hook = LateFetchSubmitHook.extending(super()._get_hook(), self._submission)
        if hook._is_yarn_cluster_mode and not self._yarn_track_via_rm_api:
            self.durable = False  # it cannot reconnect there, and a second job does no harm
        return hook

    def poll_until_complete(self, external_id: Any, context: Context) -> None:
        if self._hook is not None and self._hook._is_yarn_cluster_mode:
            self._hook._yarn_application_id = external_id  # or a retry that has reconnected could not kill it
        super().poll_until_complete(external_id, context)

    def on_kill(self) -> None:
        """The hook knows every way to kill a job. On YARN, SparkSubmitOperator tries only the optional REST API."""
        if self._hook is not None:
            self._hook.on_kill()


@dataclass(frozen=True)
class _InTask:
    """The launcher of one try of a task."""

    operator: LanceSparkJobOperator
    this: Try

    def launch(self, job: PreparedJob, credentials: Credentials) -> None:
        self.this.may_have_launched = True
        self.operator.submit(self.this.context, job, credentials)


def _require_no_secret(job: Job, conf: Mapping[str, str]) -> None:
    predicates = job.target.checks.predicates if job.target.checks else ()
    if job.query.has_secrets or any(redact(text) != text for text in (*conf.values(), *predicates)):
        raise JobError(
            "The SQL, a parameter, a check or a setting has a value that Airflow masks as a secret, and a "
            "bundle holds none. Read it from a table instead, or leave out staging_uri."
        )


def _sources_that_moved_on(job: Job, credentials: Credentials, pinned_by: Mapping[str, Any]) -> list[str]:
    """Says which sources have changed since their pins. Whoever clears a task often expects it to see that."""
    from lance_late_fetch.changes.new_data import look
    from lance_late_fetch.table.store import Store

    notes = []
    for name, pin in job.query.pins.items():
        if pin.chosen or pin.uri == job.target.table.uri:
            continue
        with contextlib.suppress(LateFetchError):  # the run itself says what is wrong, if it needs the source
            latest, has_changed = look(Store(pin.table, credentials.sources[name]), pin)
            if latest and has_changed:
                notes.append(
                    f"{name} has moved on since its pin, from version {pin.version} to {latest.version}, and this "
                    f"run reads the pinned one. To see the new rows, {pinning.how_to_pin_anew([pinned_by[name]])}"
                )
    return notes


def _mask_secrets(query: Query) -> bool:
    """Masks each secret parameter also as filters and errors quote it. Returns whether the query has a secret."""
    has_secrets = any(redact(text) != text for text in (query.sql, query.where))
    for name, value in (*query.parameters.items(), *query.transform_arguments.items()):
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and redact(text, name) != text:
                mask_secret([text, text.replace("'", "''"), repr(text)[1:-1]])
                has_secrets = True
    return has_secrets
