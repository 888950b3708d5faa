"""Tells a retry from a clear."""

from datetime import UTC, datetime
from typing import Any

from airflow.sdk import Context

from lance_late_fetch.spec.job import Attempt, Backfill, Query, Target, digest, query_hash


def identity_of(instance: Any) -> dict[str, Any]:
    """What names a task instance, over all its tries."""
    return {
        "dag_id": instance.dag_id,
        "task_id": instance.task_id,
        "run_id": instance.run_id,
        "map_index": -1 if instance.map_index is None else instance.map_index,
    }


def attempt_for(context: Context, retries: int | None, query: Query, target: Target | Backfill) -> Attempt:
    instance = context["ti"]
    run = identity_of(instance)
    # A run that is deleted and made again has the same id, and counts its tries from 1 again.
    run_start = getattr(context.get("dag_run"), "start_date", None)
    task_key = digest(run, run_start and run_start.timestamp())
    # Only a clear changes max_tries: it becomes the tries so far plus `retries`.
    run_key = digest(
        task_key, instance.max_tries, retries, sorted(query.sources.items()), query_hash(query, target)
    )
    started_at = instance.start_date or datetime.now(UTC)
    return Attempt(
        started_at=datetime.fromtimestamp(started_at.timestamp(), UTC),
        run_key=run_key,
        task_key=task_key,
        try_number=instance.try_number,
        run=run,
    )
