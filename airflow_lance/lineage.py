"""What OpenLineage is told. It asks in a forked process, where Lance is not safe, so the task looks first."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from lance_late_fetch.errors import LateFetchError
from lance_late_fetch.spec.pin import Pin

if TYPE_CHECKING:
    from openlineage.client.event_v2 import Dataset

    from lance_late_fetch.table.store import Store


@dataclass(frozen=True)
class Described:
    uri: str
    version: int | None = None
    #: Name → Arrow type.
    columns: dict[str, str] = field(default_factory=dict)

    def to_openlineage(self) -> "Dataset":
        from openlineage.client.event_v2 import Dataset
        from openlineage.client.facet_v2 import DatasetFacet, dataset_version_dataset, schema_dataset

        facets: dict[str, DatasetFacet] = {}
        if self.version is not None:
            facets["version"] = dataset_version_dataset.DatasetVersionDatasetFacet(str(self.version))
        if self.columns:
            fields = [schema_dataset.SchemaDatasetFacetFields(*column) for column in self.columns.items()]
            facets["schema"] = schema_dataset.SchemaDatasetFacet(fields)
        if "://" not in self.uri:
            return Dataset("file", self.uri, facets=facets)
        parts = urlsplit(self.uri)
        scheme = "s3" if parts.scheme.startswith("s3") else parts.scheme
        return Dataset(f"{scheme}://{parts.netloc}", parts.path.lstrip("/") or "/", facets=facets)


@dataclass(frozen=True)
class Lineage:
    inputs: list[Described] = field(default_factory=list)
    outputs: list[Described] = field(default_factory=list)

    def to_openlineage(self) -> Any:
        from airflow.providers.openlineage.extractors import OperatorLineage

        return OperatorLineage(
            inputs=[table.to_openlineage() for table in self.inputs],
            outputs=[table.to_openlineage() for table in self.outputs],
        )


def described(pinned: Iterable[tuple[Pin, "Store"]]) -> list[Described]:
    from lance_late_fetch.table.pins import open_pinned

    found = []
    for pin, store in pinned:
        try:
            columns = {column.name: str(column.type) for column in open_pinned(pin, store).schema}
        except LateFetchError:  # lineage must not fail a task that has published
            columns = {}
        found.append(Described(pin.uri, pin.version, columns))
    return found
