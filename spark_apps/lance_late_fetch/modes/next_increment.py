"""Works out which source versions the next increment of a series covers."""

from dataclasses import dataclass, replace

from lance_late_fetch.changes.added_rows import REBUILD
from lance_late_fetch.commit.receipt_log import ReceiptLog
from lance_late_fetch.errors import JobError
from lance_late_fetch.modes.series import Series
from lance_late_fetch.spec.hashing import digest
from lance_late_fetch.spec.increment import Increment, Span, joined, key_for, without
from lance_late_fetch.spec.job import Job
from lance_late_fetch.spec.pin import TARGET, Fingerprint, Pin
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.spec.receipt_formats import format_1_job_hash
from lance_late_fetch.spec.table import folder_of
from lance_late_fetch.table.history import History, with_fingerprint
from lance_late_fetch.table.store import Store

_NEW_SERIES = "To keep both in this target, give this job a `series` of its own."


@dataclass(frozen=True)
class NextIncrement:
    increment: Increment
    #: The source, with `since` at the version after which the target lacks rows.
    pin: Pin
    #: What the last receipt remembers of that version.
    seen: Fingerprint | None
    #: Whether the user has said where the series is, by a `since` at or after its end.
    is_vouched_for: bool


def next_increment(
    series_name: str, job: Job, pin: Pin, source: Store, log: ReceiptLog
) -> NextIncrement | None:
    """Returns None if the target has all the pin's rows."""
    series, target = Series(series_name, log), log.store.uri
    position = series.position()
    last, history = position.last, History(source, source.head())
    published, newest = _published(last, series_name, pin, history)
    if not published and pin.since == TARGET and series.has_unaccounted_rows():
        raise JobError(
            f"{target} has rows, but no record of the versions of {pin.uri} that series {series_name!r} has "
            "published. Run once with since=<the last version that the target holds>, or since=0 to add every row."
        )
    end = published[-1][1] if published else 0
    start = end if pin.since == TARGET else int(pin.since or 0)
    is_vouched_for = pin.since != TARGET and pin.since_commit_id is None and start >= end
    if last and position.is_in_doubt and not is_vouched_for:
        raise JobError(
            f"A cleanup of {target} has erased what happened after {last.author} published {last.subject}, and its "
            f"rows do not show it either: the table may have been restored or overwritten. If it still is as that "
            f"run left it, but for rows that you deleted, run once with since={end}. Otherwise {REBUILD}."
        )
    takes_over = last is not None and _is_another_job(job, last)
    if last and takes_over and (start < end or pin.since == TARGET):
        # It would find its rows published by the other job, and never add its own.
        raise JobError(
            f"The increments of series {series_name!r} in {target} are those of another query, last run by "
            f"{last.author}. {_NEW_SERIES} To take the series over, run once with since={end}."
        )

    missing, again = without((start, pin.version), published), None
    if missing and (len(missing) > 1 or missing[0][1] < pin.version):
        low, high = missing[0]
        raise JobError(
            f"{target} has later increments, but not the rows added after version {low} up to version "
            f"{high} of {pin.uri}. Publish those on their own: since={low}, version={high}."
        )
    if missing:
        start = missing[0][0]
    elif job.attempt.try_number > 1 and (
        again := next(
            (own for own in series.increments_of(job.attempt.run) if own.until == pin.version), None
        )
    ):
        start = again.since
    elif start <= end and not takes_over and not position.is_in_doubt:
        return None

    commit_id, seen = pin.since_commit_id if start == pin.since else None, None
    if last and newest and start == newest.version:
        seen = newest.fingerprint
        if not is_vouched_for and not (_is_at(newest, pin) and history.cleaned.existed_at(last.started_at)):
            commit_id = commit_id or newest.commit_id
    increment = Increment(
        key=again.key if again else key_for(series_name, (start, pin.version), job.attempt.id),
        since=start,
        until=pin.version,
        published=joined([*published, (start, pin.version)]),
        newest=newest if newest and newest.version > pin.version else with_fingerprint(pin.whole(), source),
        follows=position.attempt_id,
        is_repeat=again is not None,
        job_hash=digest(job.query.computation()),
    )
    return NextIncrement(
        increment, replace(pin, since=start, since_commit_id=commit_id), seen, is_vouched_for
    )


def _published(last: Receipt | None, series: str, pin: Pin, source: History) -> tuple[list[Span], Pin | None]:
    """Returns the source's versions that the series has published, and the newest of them."""
    if last is None or last.series != series:  # an overwrite restarts only its own series
        return [], None
    if last.increment:
        increment = Increment.from_json(last.increment)
        published, newest = increment.published, increment.newest
    else:
        read = [Pin.from_json(data) for data in last.sources.values() if "version" in data]
        if not (pins := [each for each in read if _is_at(each, pin)]):
            return [], None
        newest = max(pins, key=lambda each: each.version)
        published = [(0, newest.version)]
    # A table that was moved has another URI, but the same commits.
    is_same = source.has(newest)
    if is_same is False or (is_same is None and not _is_at(newest, pin)):
        raise JobError(
            f"The target's increments came from another table: {newest.uri}, up to its version {newest.version}. "
            f"{pin.uri} is not that table, or was dropped and recreated. {_NEW_SERIES} Or {REBUILD}."
        )
    return published, newest


def _is_at(pin: Pin, other: Pin) -> bool:
    return folder_of(pin.uri) == folder_of(other.uri)


def _is_another_job(job: Job, last: Receipt) -> bool:
    """True if both the task and the query differ from the last increment's.

    If only one does, it is the same job, edited or renamed.
    """
    identity = ("dag_id", "task_id", "map_index")
    is_same_task = "dag_id" in last.run and all(
        job.attempt.run.get(key) == last.run.get(key) for key in identity
    )
    hashes = digest(job.query.computation()), format_1_job_hash(job.query)
    return last.increment is not None and not is_same_task and last.increment["job_hash"] not in hashes
