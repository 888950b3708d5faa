"""A target's increments: where they ended, and which one comes next.

Each increment's receipt names all source versions that the series has published, so only the last is read.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import lance
import pyarrow.compute as pc

from lance_late_fetch.errors import STORE_ERRORS, JobError, TransientError
from lance_late_fetch.increment import COLUMN, Increment, Span, joined, without
from lance_late_fetch.job import Job, Target, query_hash
from lance_late_fetch.location import Location
from lance_late_fetch.receipt import Receipt
from lance_late_fetch.snapshot import TARGET, Pin
from lance_late_fetch.storage import history, tables
from lance_late_fetch.storage.added_rows import added_rows, live_rows
from lance_late_fetch.storage.ledger import Entry, Ledger, Outcome

log = logging.getLogger(__name__)

_REBUILD = "To start over, rebuild the target by one run with overwrite=True on a pin without since."
_NEW_SERIES = "To keep both in this target, give this job a `series` of its own."


def next_increment(job: Job, source: Location, target: Location) -> Job | None:
    """The job, narrowed to the rows that its target lacks. None if there are none."""
    if source.is_same_as(target):
        raise JobError(f"{target.uri} cannot take increments of itself: each would be the next one's source.")
    try:
        return _next_increment(job, source, target)
    except STORE_ERRORS as error:
        raise tables.store_error(
            f"Cannot find the next increment of {target.uri}", error, source, target
        ) from None


def require_unmoved(increment: Increment, target: Location, head: lance.LanceDataset) -> None:
    last = next(_published(increment.series, target, head), None)
    if (last and last.attempt_id) != increment.follows:
        raise TransientError(
            f"Another run has published to {target.uri} since this increment was planned, so nothing was "
            "published. A retry, or the next run, takes the rows that are still missing."
        )


def _next_increment(job: Job, source: Location, target: Location) -> Job | None:
    assert isinstance(job.target, Target)
    assert job.target.series is not None
    ((name, pin),), series = job.query.increments.items(), job.target.series
    head = tables.open_if_exists(target)
    last = None if head is None else next(_published(series, target, head), None)
    published, newest = _progress(last, pin, source)
    if not published and pin.since == TARGET and head is not None and _has_unknown_rows(head, series):
        raise JobError(
            f"{target.uri} has rows, but no increment or overwrite from {pin.uri} that says up to which version. "
            "Run once with since=<the last version that the target holds>, or since=0 to add every row."
        )
    end = published[-1][1] if published else 0
    start = end if pin.since == TARGET else int(pin.since or 0)
    if last is not None and last.increment and (start < end or pin.since == TARGET):
        _require_same_job(job, last, series)

    missing, again = without((start, pin.version), published), None
    if not missing and head is not None and job.attempt.try_number > 1:  # it may have been cleared
        own = (receipt.increment for receipt in _published(series, target, head, job.attempt.run))
        again = next(
            (Increment.from_json(found) for found in own if found and found["until"] == pin.version), None
        )
    if again:
        start = again.since
    elif not missing and start <= end:
        log.info("%s already has the rows of %s up to version %s.", target.uri, pin.uri, pin.version)
        return None
    elif missing:
        if len(missing) > 1 or missing[0][1] < pin.version:
            low, high = missing[0]
            raise JobError(
                f"{target.uri} has later increments, but not the rows added after version {low} up to version "
                f"{high} of {pin.uri}. Publish those on their own: since={low}, version={high}."
            )
        start = missing[0][0]
    narrowed = replace(pin, since=start, since_commit_id=pin.since_commit_id if start == pin.since else None)
    # An empty increment is published only to remember that versions were left out on purpose.
    if (
        not live_rows(tables.open_pinned(pin, source), added_rows(narrowed, source))
        and start <= end
        and not again
    ):
        log.info("No row was added to %s after version %s, up to version %s.", pin.uri, start, pin.version)
        return None
    increment = Increment(
        series=series,
        key=again.key if again else f"{series}:{start}-{pin.version}:{job.attempt.id[:12]}",
        since=start,
        until=pin.version,
        published=joined([*published, (start, pin.version)]),
        newest=(newest if newest and newest.version > pin.version else pin).whole().to_json(),
        follows=last.attempt_id if last else None,
        is_repeat=again is not None,
        job_hash=query_hash(job.query, job.target),
    )
    log.info(
        "Increment %s: the rows added after version %s, up to version %s.", increment.key, start, pin.version
    )
    return replace(
        job,
        query=replace(job.query, sources={**job.query.sources, name: narrowed}),
        target=replace(job.target, partition={COLUMN: increment.key}, increment=increment),
    )


def _published(
    series: str, target: Location, head: lance.LanceDataset, run: Mapping[str, str | int] | None = None
) -> Iterator[Receipt]:
    """The series' increments that stand in `head`, newest first, down to the last overwrite.

    With `run`, only the increments that it published.

    Overlapping runs commit in the order in which they started, and all of these overlap.
    """
    for entry in Ledger(target).newest_first():
        receipt = entry.receipt
        is_overwrite = not receipt.partition and not receipt.columns
        is_wanted = receipt.series == series and run in (None, receipt.run)
        if (is_overwrite or is_wanted) and _stands(entry, head):
            yield receipt
            if is_overwrite:
                return


def _stands(entry: Entry, head: lance.LanceDataset) -> bool:
    """Whether it was committed, and neither a restore nor someone else's overwrite has undone it."""
    outcome, receipt = entry.settle(head)
    if outcome is Outcome.UNKNOWN:
        if not receipt.increment:
            raise JobError(
                f"{receipt.author} died at its commit, and a cleanup has since erased whether it overwrote "
                f"{receipt.target_uri}. {_REBUILD}"
            )
        return receipt.increment["key"] in _keys(head)
    version = receipt.target_version
    if version is None or version > head.version:
        return False
    for later, made_by in history.ancestry(head, version - 1):
        if later == version:
            return made_by is None or receipt.target_commit_id in (None, made_by.uuid)
        overwrote = made_by is not None and isinstance(made_by.operation, lance.LanceOperation.Overwrite)
        if history.parent_of(later, made_by) < version or overwrote:
            return False
    return True


def _progress(last: Receipt | None, pin: Pin, source: Location) -> tuple[list[Span], Pin | None]:
    """The source's versions that are published, and the newest of them."""
    if last is None:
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
    if is_same is False or (is_same is None and newest.uri != pin.uri):
        raise JobError(
            f"The target's increments came from another table: {newest.uri}, up to its version {newest.version}. "
            f"{pin.uri} is not that table, or was dropped and recreated. {_NEW_SERIES} {_REBUILD}"
        )
    return published, newest


def _require_same_job(job: Job, last: Receipt, series: str) -> None:
    """A second job would find its rows published by the first, and never add its own."""
    assert last.increment is not None
    assert job.target is not None
    is_same_task = all(
        last.run.get(key) == job.attempt.run.get(key) for key in ("dag_id", "task_id", "map_index")
    )
    if not is_same_task and last.increment["job_hash"] != query_hash(job.query, job.target):
        raise JobError(
            f"The increments of series {series!r} in {last.target_uri} are those of another query, last run by "
            f"{last.author}. {_NEW_SERIES} To take the series over, run once with "
            f"since={last.increment['newest']['version']}."
        )


def _has_unknown_rows(head: lance.LanceDataset, series: str) -> bool:
    return any(key is None or key.rsplit(":", 2)[0] == series for key in _keys(head))


def _keys(head: lance.LanceDataset) -> Iterator[str | None]:
    if COLUMN not in head.schema.names:
        yield from [None] if head.count_rows() else []
        return
    for batch in head.to_batches([COLUMN]):
        yield from pc.unique(batch[0]).to_pylist()
