"""Publishing rows: the staged fragments replace a partition."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import lance
from lance.fragment import FragmentMetadata
from lance.schema import LanceSchema

from lance_late_fetch.commit.atomicity import conflict_token
from lance_late_fetch.commit.loop import commit
from lance_late_fetch.commit.receipt_log import Footprint
from lance_late_fetch.errors import JobError, TransientError
from lance_late_fetch.modes.series import require_unmoved
from lance_late_fetch.spec.pin import Pin
from lance_late_fetch.spec.receipt import Receipt
from lance_late_fetch.table import pins as tables
from lance_late_fetch.writing.destination import Destination
from lance_late_fetch.writing.fragments import Staged, layout_of, write_files
from lance_late_fetch.writing.removal import Planned, Remover, changed_since


@dataclass(frozen=True)
class Publication:
    destination: Destination
    staged: Sequence[Staged]
    #: Lacks only the target's version. Its `rows` is what the query produced.
    receipt: Receipt
    allow_empty: bool = False
    #: Pins of the target itself, if the query read it.
    own_pins: Sequence[Pin] = ()
    #: What executors have already found out about the rows to replace.
    planned: Planned | None = None

    @property
    def fragments(self) -> list[FragmentMetadata]:
        return [fragment for task in self.staged for fragment in task.fragments]

    @property
    def files(self) -> list[str]:
        return [file.path for task in self.staged for file in task.files]


def publish(publication: Publication) -> Receipt:
    """Replaces the partition by the staged rows in one commit, or changes nothing."""
    require_rows(publication.receipt.rows, sum(task.rows for task in publication.staged))
    return commit(publication.destination.location, publication.receipt, _Replacement(publication))


def require_rows(produced: int, written: int) -> None:
    if written != produced:
        raise TransientError(
            f"The query produced {produced} rows but {written} were written, so nothing "
            "was published. A query that is not deterministic can cause this when Spark repeats a task."
        )


class _Replacement:
    def __init__(self, publication: Publication) -> None:
        self._publication, self._location = publication, publication.destination.location
        self._remover = Remover(publication.destination, publication.planned)
        self.files = publication.files
        self.footprint: Footprint = {}

    def plan(self, head: lance.LanceDataset | None) -> lance.LanceOperation.BaseOperation:
        return self._creation() if head is None else self._replacement(head)

    def _creation(self) -> lance.LanceOperation.Overwrite:
        destination = self._publication.destination
        if destination.exists:
            raise TransientError(f"{self._location.uri} was dropped while this run was writing.")
        if not self._publication.fragments:  # no file fixes the file version, so it will be the newest
            destination = replace(destination, storage_version=None)
        _, schema = write_files([], destination)
        self._require_layout(schema)
        return lance.LanceOperation.Overwrite(schema, self._publication.fragments)

    def _replacement(self, head: lance.LanceDataset) -> lance.LanceOperation.Update:
        publication, partition = self._publication, self._publication.destination.partition
        self._require_layout(head.lance_schema)
        if publication.receipt.increment:
            require_unmoved(publication.receipt, self._location, head)
            if not publication.receipt.increment["is_repeat"]:
                return lance.LanceOperation.Update(
                    new_fragments=publication.fragments, inserted_rows_filter=conflict_token()
                )
        for pin in publication.own_pins:
            if changed_since(tables.open_pinned(pin, self._location), head, partition):
                raise JobError(
                    f"{self._location.uri} is both source and target, and the rows to replace "
                    f"({publication.receipt.scope}) have changed since version {pin.version} was pinned. "
                    "Publishing would undo that change. Pin anew by clearing the snapshot task."
                )
        removal = self._remover.plan(head.get_fragments())
        if removal.rows and not publication.fragments and not publication.allow_empty:
            raise JobError(
                f"The result is empty, and publishing it would remove {removal.rows:,} rows "
                f"({publication.receipt.scope}) from {self._location.uri}. If that is meant, set allow_empty."
            )
        return lance.LanceOperation.Update(
            removal.removed_ids, removal.updated, publication.fragments, inserted_rows_filter=conflict_token()
        )

    def _require_layout(self, schema: LanceSchema) -> None:
        """Staged files name columns by id. New nullable columns are harmless: they read as null."""
        layout, written = layout_of(schema), set(self._publication.destination.schema.names)
        same = all(t.layout.items() <= layout.items() for t in self._publication.staged if t.fragments)
        fields = schema.to_pyarrow()
        if (
            not same
            or not written <= set(fields.names)
            or any(
                not field.nullable and (field.name not in written or self._may_be_null(field.name))
                for field in fields
            )
        ):
            raise TransientError(
                f"The columns of {self._location.uri} changed while this run was writing, "
                "so nothing was published. A retry writes for the new ones."
            )

    def _may_be_null(self, column: str) -> bool:
        return bool(self._publication.destination.schema.field(column).nullable)
