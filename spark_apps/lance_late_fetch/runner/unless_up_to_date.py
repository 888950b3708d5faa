"""Runs a job that is one commit, unless its target has the result already."""

import logging
from dataclasses import replace

from lance_late_fetch.freshness.failed_tries import forget_failures
from lance_late_fetch.reading.listings import FilesHash, hasher_without_spark
from lance_late_fetch.runner.procedure import OpenStaging, Workspace
from lance_late_fetch.runner.single import SingleRun
from lance_late_fetch.spec.backfilled import Skip
from lance_late_fetch.spec.job import Job, PreparedJob
from lance_late_fetch.spec.receipt import Receipt

log = logging.getLogger(__name__)

#: In a prepared job's plan: the receipt of the run whose rows stand.
_STANDING = "standing"


class UnlessUpToDate:
    """Implements Procedure, for `skip_unchanged`. A run that is left out takes no place in the order."""

    def __init__(self, job: Job, workspace: Workspace) -> None:
        self._job = job
        self._workspace = workspace
        self._run = SingleRun(job, workspace)

    def prepare(self) -> PreparedJob | None:
        standing = None
        if not self._run.is_finished():
            standing = self._standing_receipt()
        if standing is None:
            return self._run.prepare()
        return PreparedJob(self._job, plan={_STANDING: standing.to_json()}, needs_driver=False)

    def is_finished(self) -> bool:
        return self._run.is_finished()

    def drive(self, prepared: PreparedJob, open_staging: OpenStaging, files_hash: FilesHash) -> None:
        self._run.drive(prepared, open_staging, files_hash)

    def outcome(self, prepared: PreparedJob) -> Receipt:
        if _STANDING not in prepared.plan:
            return self._run.outcome(prepared)
        standing = Receipt.from_json(prepared.plan[_STANDING])
        if not standing.left_out_of_date:
            forget_failures(self._workspace.target, [standing.partition])
        return replace(standing, was_up_to_date=True)

    def _standing_receipt(self) -> Receipt | None:
        freshness = self._workspace.freshness
        published = freshness.result_of_the_job()
        if not published:
            return None
        files_hash = hasher_without_spark(self._workspace.credentials)
        reason = None
        out_of_date = []
        for each in published:
            skip, reason = freshness.judge(self._job, each, files_hash)
            if reason:
                break
            if skip is Skip.OUT_OF_DATE:
                out_of_date.append(each.partition)
        freshness.checks.save()
        if reason:
            log.info("Running, because %s.", reason)
            return None
        if any(each.is_edited for each in published):
            log.warning("Someone has edited the rows since. They stay so, because the input is unchanged.")
        standing = self._workspace.log.receipt_of(published[0].name.run_key or "")
        return standing and replace(standing, left_out_of_date=out_of_date)
