"""What to do about a partition that needs a look, and where in Airflow to do it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from airflow_lance.report import marks
from airflow_lance.report.html import Links
from airflow_lance.report.known_tables import KnownTable, KnownTables, MaySee, Task
from airflow_lance.report.marks import Mark
from airflow_lance.report.summary import key_of
from lance_late_fetch.spec.status import PartitionStatus, Run, TableStatus

#: Returns, by its sources' names, the tasks that have pinned them for a task. None if that is not known.
PinnedBy = Callable[[Task], Mapping[str, Sequence[Task]] | None]


@dataclass(frozen=True)
class InAirflow:
    """What the API server adds to a page."""

    links: Links
    opened_from: Task | None
    tables: KnownTables
    #: None for a page of release 0.3.0.
    known: KnownTable | None
    pinned_by: PinnedBy
    may_see: MaySee


@dataclass(frozen=True)
class Remedy:
    """Some sentences, in which the words `link` lead to `address`."""

    before: str
    link: str = ""
    address: str | None = None
    after: str = ""
    #: Whether a click on the partition goes straight there. Otherwise it leads to these words.
    is_direct: bool = False

    @property
    def text(self) -> str:
        return f"{self.before}{self.link}{self.after}"


_ASK_ITS_OWNER = Remedy("That is up to a DAG that you may not see. Ask its owner.")
_STARTS_OUT_OF_SIGHT = Remedy(
    "The staleness starts further up, in a table that no DAG which you may see has recorded. Ask its owner, or "
    "run airflow-lance status, which names it."
)
_RUN_THE_COMMAND = Remedy("It was run outside Airflow. Run that command again.")
_THE_SAME_FOR_ALL = {
    marks.EDITED: Remedy(
        "Computing it again undoes the edit, and brings deleted rows back. To keep rows out for good, take them "
        "down first: LanceTakedownOperator, or airflow-lance takedown."
    ),
    marks.UNCHECKED: Remedy(
        "Refresh this page: a status task opens every source, and other tasks only their own. If it stays "
        "unchecked, a source is out of reach, a cleanup hides the answer, or the query can give another result each "
        "time. Compute it again if you need to be sure."
    ),
    marks.UNRECORDED: Remedy(
        "If another program or an upsert writes these rows, there is nothing to do. To have them checked for late "
        "data, publish them by a backfill."
    ),
}


class Remedies:
    def __init__(self, table: TableStatus, airflow: InAirflow | None) -> None:
        self._name = table.name
        self._airflow = airflow
        self._links = airflow.links if airflow else None
        publishers = [each.published_by for each in table.partitions if each.published_by]
        self._last_publisher = max(publishers, key=lambda run: run.version or 0, default=None)

    def of(self, mark: Mark, partition: PartitionStatus) -> list[Remedy]:
        if mark in _THE_SAME_FOR_ALL:
            return [_THE_SAME_FOR_ALL[mark]]
        if mark is marks.MISSING:
            return [self._for_missing()]
        runs = {marks.FAILED: partition.failed, marks.NOT_REACHED: partition.not_reached_by}
        run = runs.get(mark, partition.published_by)
        if mark is marks.EMPTY:
            return [self._for_empty(run)]
        assert run is not None
        if mark is marks.OUT_OF_DATE and (further_up := self._further_up(partition)):
            return further_up
        without_a_task = self._without_a_task(run)
        if without_a_task:
            return [without_a_task]
        if mark is marks.OUT_OF_DATE:
            return self._for_out_of_date(run, partition)
        return [self._for_failed(run)]

    def _without_a_task(self, run: Run) -> Remedy | None:
        """Returns None if the run's task is there to be cleared."""
        if not run.run:
            return _ASK_ITS_OWNER
        if "dag_id" not in run.run:
            return _RUN_THE_COMMAND
        if self._links and not self._links.task(run.run):
            return self._new_run("Its run has been deleted.", run.run)
        return None

    def _for_failed(self, run: Run) -> Remedy:
        address = self._links.task(run.run, run.try_number) if self._links else None
        after = ", fix the cause on its Failed: line, and clear it."
        return Remedy("Open the log of ", task_label(run.run), address, after, is_direct=True)

    def _further_up(self, partition: PartitionStatus) -> list[Remedy]:
        """Returns none unless another table must be fixed first."""
        starts = [name for name in partition.stale_from if name != self._name]
        if not starts:
            return []
        airflow = self._airflow
        if airflow is None or airflow.known is None:
            return [Remedy(f"The staleness starts in {', '.join(starts)}. Run the jobs from there down.")]
        keys = list(map(key_of, starts))
        remedies = []
        for table in airflow.tables.to_fix_first(airflow.known, keys):
            before = "The staleness starts further up. First fix "
            remedies.append(
                Remedy(before, table.summary.name, airflow.links.table(table.key), ".", is_direct=True)
            )
        if not all(map(airflow.tables.find, keys)):
            remedies.append(_STARTS_OUT_OF_SIGHT)
        return remedies

    def _for_out_of_date(self, run: Run, partition: PartitionStatus) -> list[Remedy]:
        pinned_by = self._airflow.pinned_by(run.run) if self._airflow else None
        if pinned_by is None:
            return [self._find_the_pin(run)]
        sources = [name for name in pinned_by if name in partition.changed]
        started_further_up = any(name != self._name for name in partition.stale_from)
        if not sources and started_further_up:  # that table has been fixed since
            sources = list(pinned_by)
        if not all(pinned_by[name] for name in sources):
            return [self._find_the_pin(run)]
        renewing = {task["task_id"] for task in itertools.chain(*pinned_by.values()) if _renews_in(run, task)}
        if len(renewing) > 1 and all(_renews_in(run, task) for name in sources for task in pinned_by[name]):
            return [self._all_new_pins(run)]
        if sources:
            remedies = [self._new_pin(run, task) for name in sources for task in pinned_by[name]]
            return list(dict.fromkeys(remedies))
        # Files or its own table have changed. Its other days should still not go back to an old pin.
        for task in itertools.chain(*pinned_by.values()):
            if task["renews"]:
                return [self._new_pin(run, task)]
        return [self._clear(run.run, "It then reads its input anew.")]

    def _new_pin(self, run: Run, pinning: Task) -> Remedy:
        assert self._airflow is not None
        if not self._airflow.may_see(pinning["dag_id"]):
            return _ASK_ITS_OWNER
        if not pinning["renews"]:
            why = f"A clear would read the old rows, because {pinning['task_id']} pins a given version or an event's."
            why += " It needs a later one."
            return self._new_run(why, run.run)
        if not self._airflow.links.task(pinning):
            return self._new_run("The run that pinned its source has been deleted.", run.run)
        return self._clear(pinning, f"Clearing only {run.run['task_id']} would read the old rows again.")

    def _all_new_pins(self, run: Run) -> Remedy:
        after = ". It has several pins, and one that is not cleared would give its old rows again."
        return self._in_dag_run("Clear the whole run ", run.run, after)

    def _find_the_pin(self, run: Run) -> Remedy:
        after = ", clear the task that pinned its source, with its downstream."
        return self._in_dag_run("In the run ", run.run, after)

    def _in_dag_run(self, before: str, task: Task, after: str) -> Remedy:
        address = self._links.dag_run(task) if self._links else None
        return Remedy(before, f"{task['dag_id']} {task['run_id']}", address, after, is_direct=True)

    def _clear(self, task: Task, why: str) -> Remedy:
        address = self._links.task(task) if self._links else None
        return Remedy("Clear ", task_label(task), address, f" with its downstream. {why}", is_direct=True)

    def _new_run(self, why: str, task: Task) -> Remedy:
        address = self._links.dag(task) if self._links else None
        return Remedy(f"{why} Start a new run of ", task["dag_id"], address, " that covers it.")

    def _for_missing(self) -> Remedy:
        run = self._last_publisher
        if run is None or "dag_id" not in run.run:
            return Remedy("Publish it by a backfill, if its source has rows for it.")
        after = (
            ", clear the run for it if that has failed. Otherwise choose Trigger, and there Backfill, or a single run "
            "if the DAG has a backfill task."
        )
        address = self._links.dag(run.run) if self._links else None
        return Remedy("In ", str(run.run["dag_id"]), address, after)

    def _for_empty(self, run: Run | None) -> Remedy:
        address = None
        if self._links and run:
            address = self._links.report(run.run, run.try_number)
        after = " has its query and sources. If rows for it arrive there, a refresh shows it as out of date."
        return Remedy("", "The run's report", address, after)


def _renews_in(run: Run, pinning: Task) -> bool:
    """Whether clearing a task's DAG run renews one of its pins."""
    return bool(pinning["renews"]) and all(pinning[name] == run.run[name] for name in ("dag_id", "run_id"))


def task_label(task: Task) -> str:
    mapped = ""
    if task.get("map_index", -1) != -1:
        mapped = f"[{task['map_index']}]"
    return f"{task['dag_id']}.{task['task_id']}{mapped} ({task['run_id']})"
