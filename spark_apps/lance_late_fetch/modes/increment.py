"""Narrows an incremental job to the rows that its target lacks."""

import logging
from dataclasses import dataclass, field, replace

import lance

from lance_late_fetch.changes.added_rows import added_rows, live_rows
from lance_late_fetch.commit.atomicity import conflict_token, require_atomic_commits
from lance_late_fetch.commit.loop import commit
from lance_late_fetch.commit.receipt_log import Footprint
from lance_late_fetch.errors import STORE_ERRORS, JobError, TransientError
from lance_late_fetch.modes.series import REBUILD, has_unaccounted_rows, require_unmoved, standing
from lance_late_fetch.spec.increment import COLUMN, DEFAULT_SERIES, Increment, Span, joined, without
from lance_late_fetch.spec.job import Attempt, Job, Query, Target, digest, query_hash
from lance_late_fetch.spec.pin import TARGET, Pin
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.table import Location
from lance_late_fetch.table import pins as tables
from lance_late_fetch.table.cleaned_history import Erased

log = logging.getLogger(__name__)

_NEW_SERIES = "To keep both in this target, give this job a `series` of its own."


def next_increment(job: Job, source: Location, target: Location) -> Job | None:
    """The job for the missing rows. None if there are none; the series then moves on without Spark."""
    if source.is_same_as(target):
        raise JobError(f"{target.uri} cannot take increments of itself: each would be the next one's source.")
    try:
        head = tables.open_if_exists(target)
        narrowed = _narrowed(job, source, target, head)
        if narrowed is None:
            return None
        assert isinstance(narrowed.target, Target)
        assert narrowed.target.increment is not None
        (pin,), increment = narrowed.query.increments.values(), narrowed.target.increment
        if live_rows(tables.open_pinned(pin, source), added_rows(pin, source)):
            log.info(
                "Increment %s: the rows added after version %s, up to %s.",
                increment.key,
                pin.since,
                pin.version,
            )
            return narrowed
        log.info("No row was added to %s after version %s, up to %s.", pin.uri, pin.since, pin.version)
        if head is not None and not increment.is_repeat:
            _move_on(narrowed.query, narrowed.target, job.attempt, target)
    except STORE_ERRORS as error:
        raise tables.store_error(
            f"Cannot find the next increment of {target.uri}", error, source, target
        ) from None
    return None


def _narrowed(job: Job, source: Location, target: Location, head: lance.LanceDataset | None) -> Job | None:
    assert isinstance(job.target, Target)
    ((name, pin),), series = job.query.increments.items(), job.target.series
    last = None if head is None else next(standing(series, target, head), None)
    published, newest = _progress(last, series, pin, source)
    if not published and pin.since == TARGET and head is not None and has_unaccounted_rows(head, series):
        raise JobError(
            f"{target.uri} has rows, but no record of the versions of {pin.uri} that series {series!r} has "
            "published. Run once with since=<the last version that the target holds>, or since=0 to add every row."
        )
    end = published[-1][1] if published else 0
    start = end if pin.since == TARGET else int(pin.since or 0)
    takes_over = last is not None and _is_another_job(job, last)
    if last is not None and takes_over and (start < end or pin.since == TARGET):
        # It would find its rows published by the other, and never add its own.
        raise JobError(
            f"The increments of series {series!r} in {target.uri} are those of another query, last run by "
            f"{last.author}. {_NEW_SERIES} To take the series over, run once with since={end}."
        )

    missing, again = without((start, pin.version), published), None
    if missing and (len(missing) > 1 or missing[0][1] < pin.version):
        low, high = missing[0]
        raise JobError(
            f"{target.uri} has later increments, but not the rows added after version {low} up to version "
            f"{high} of {pin.uri}. Publish those on their own: since={low}, version={high}."
        )
    if missing:
        start = missing[0][0]
    elif head is not None and (again := _before_a_clear(job, pin, series, target, head)):
        start = again.since
    elif start <= end and not takes_over:
        log.info("%s already has the rows of %s up to version %s.", target.uri, pin.uri, pin.version)
        return None
    increment = Increment(
        key=again.key if again else f"{series}:{start}-{pin.version}:{job.attempt.id[:12]}",
        since=start,
        until=pin.version,
        published=joined([*published, (start, pin.version)]),
        newest=(newest if newest and newest.version > pin.version else pin).whole().to_json(),
        follows=last.attempt_id if last else None,
        is_repeat=again is not None,
        job_hash=_job_hash(job.query),
    )
    narrowed = replace(pin, since=start, since_commit_id=pin.since_commit_id if start == pin.since else None)
    return replace(
        job,
        query=replace(job.query, sources={**job.query.sources, name: narrowed}),
        target=replace(job.target, partition={COLUMN: increment.key}, increment=increment),
    )


def _progress(last: Receipt | None, series: str, pin: Pin, source: Location) -> tuple[list[Span], Pin | None]:
    """The source's versions that are published, and the newest of them."""
    if last is None or (last.series or DEFAULT_SERIES) != series:  # an overwrite restarts only its own
        return [], None
    if last.increment:
        increment = Increment.from_json(last.increment)
        published, newest = increment.published, Pin.from_json(increment.newest)
    else:
        pins = [Pin.from_json(s) for s in last.sources.values() if s["uri"] == pin.uri and "version" in s]
        if not pins:
            return [], None
        newest = max(pins, key=lambda each: each.version)
        published = [(0, newest.version)]
    # A table that was moved has another URI, but the same commits.
    is_same = tables.is_same_table(newest, source)
    if is_same is None:
        is_same = newest.uri == pin.uri and not Erased.of(source).was_created_after(last.started_at)
    if not is_same:
        raise JobError(
            f"The target's increments came from another table: {newest.uri}, up to its version {newest.version}. "
            f"{pin.uri} is not that table, or was dropped and recreated. {_NEW_SERIES} Or {REBUILD}."
        )
    return published, newest


def _is_another_job(job: Job, last: Receipt) -> bool:
    """A task may change its query, and a query its task."""
    task = [job.attempt.run.get(key) == last.run.get(key) for key in ("dag_id", "task_id", "map_index")]
    is_same_task = "dag_id" in last.run and all(task)
    return (
        last.increment is not None and not is_same_task and last.increment["job_hash"] != _job_hash(job.query)
    )


def _job_hash(query: Query) -> str:
    return digest(query.sql, sorted(query.parameters.items()), query.job, query.transform)


def _before_a_clear(
    job: Job, pin: Pin, series: str, target: Location, head: lance.LanceDataset
) -> Increment | None:
    if job.attempt.try_number == 1:
        return None
    own = (receipt.increment for receipt in standing(series, target, head, job.attempt.run))
    return next(
        (Increment.from_json(found) for found in own if found and found["until"] == pin.version), None
    )


def _move_on(query: Query, target: Target, attempt: Attempt, location: Location) -> None:
    """So that the next increment does not need these versions, which a cleanup may have removed by then."""
    sources = {name: pin.to_json() for name, pin in query.pins.items()}
    draft = attempt.receipt(location.uri, 0, sources, query_hash(query, target))
    receipt = target.marked(replace(draft, partition={COLUMN: str(target.partition[COLUMN])}))
    require_atomic_commits(location)
    commit(location, receipt, _NoRows(receipt, location))


@dataclass(frozen=True)
class _NoRows:
    receipt: Receipt
    location: Location
    files: tuple[str, ...] = ()
    footprint: Footprint = field(default_factory=dict)

    def plan(self, head: lance.LanceDataset | None) -> lance.LanceOperation.Update:
        if head is None:
            raise TransientError(f"{self.location.uri} was dropped while this run was looking at it.")
        require_unmoved(self.receipt, self.location, head)
        return lance.LanceOperation.Update(inserted_rows_filter=conflict_token())
