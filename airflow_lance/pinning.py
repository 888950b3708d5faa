"""A pin in XCom names the tasks whose clear takes a new one, so that logs and pages can say what to clear."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from airflow_lance import templated
from airflow_lance.attempts import identity_of

#: Each is a task instance, with `renews`. There are none if they are not known.
Tasks = Sequence[Mapping[str, Any]]
_KEY = "pinned_by"


def signed(pin: Mapping[str, Any], context: Context, *, renews: bool = True) -> dict[str, Any]:
    """`renews` is False if the task would pin the same version again after a clear."""
    if "ti" not in context:
        return dict(pin)
    return {**pin, _KEY: [{**identity_of(context["ti"]), "renews": renews}]}


def handed_on(pin: Mapping[str, Any], context: Context, of_sources: Iterable[Tasks]) -> dict[str, Any]:
    """For a publishing task's pin. If it has pins of its own, clearing it alone would publish their old rows."""
    of_sources = list(of_sources)
    if not of_sources:
        return signed(pin, context)
    if not all(of_sources):
        return dict(pin)
    distinct = {tuple(sorted(task.items())): task for tasks in of_sources for task in tasks}
    return {**pin, _KEY: list(distinct.values())}


def pinning_tasks(rendered: object) -> Tasks:
    """Takes a source as a task got it."""
    pin = templated.literal(rendered)
    if isinstance(pin, Mapping) and "pin" in pin:  # of a task that publishes
        pin = pin["pin"]
    if not isinstance(pin, Mapping):
        return []
    return list(pin.get(_KEY, []))


def how_to_pin_anew(of_sources: Iterable[Tasks]) -> str:
    """Returns the end of a sentence."""
    of_sources = list(of_sources)
    names = dict.fromkeys(task["task_id"] for tasks in of_sources for task in tasks if task["renews"])
    fixed = dict.fromkeys(task["task_id"] for tasks in of_sources for task in tasks if not task["renews"])
    if names:
        remedy = f"clear the task {' and '.join(names)}, with its downstream."
        if fixed:
            remedy += f" No clear shows a change after the version that {' and '.join(fixed)} is given."
        return remedy
    if all(of_sources):
        return "start a new run. This one pins a given version, or an event's."
    return "clear the task that pinned it, with its downstream."
