"""Questions about a version's fragments, answered from its manifest."""

import re
from collections import Counter
from collections.abc import Iterable

import lance
from lance.fragment import FragmentMetadata

from lance_late_fetch.errors import JobError

#: Fragment id → its first data file and its deletion file. Equal values mean the same live rows.
RowFiles = dict[int, str]
_RANDOM_NAME = re.compile(r"[0-9a-f-]{32,}((-bucket[\w-]+)?-airflow\d+)?\.lance")


def fragments_of(dataset: lance.LanceDataset) -> list[FragmentMetadata]:
    return [fragment.metadata for fragment in dataset.get_fragments()]


def fragment_at(dataset: lance.LanceDataset, fragment_id: int) -> lance.LanceFragment:
    fragment = dataset.get_fragment(fragment_id)
    assert fragment is not None
    return fragment


def row_files(fragments: Iterable[FragmentMetadata]) -> RowFiles:
    return {f.id: f"{f.files[0].path if f.files else ''} {deletion_file_of(f)}" for f in fragments}


def has_random_name(path: str) -> bool:
    """Only such a name shows that two data files are the same."""
    return bool(_RANDOM_NAME.fullmatch(path))


def state_of(fragment: FragmentMetadata) -> str:
    """Returns a text that changes whenever the fragment's rows or values may have."""
    files = [(file.path, file.fields) for file in fragment.files]
    return f"{fragment.id} {files} {deletion_file_of(fragment)} {fragment.overlays}"


def ids_by_state(dataset: lance.LanceDataset) -> dict[str, int]:
    return {state_of(fragment): fragment.id for fragment in fragments_of(dataset)}


def data_files(fragments: Iterable[FragmentMetadata]) -> set[str]:
    return {file.path for fragment in fragments for file in fragment.files}


def require_distinct_ids(dataset: lance.LanceDataset, uri: str) -> None:
    """Refuses a table in which a row address could mean two rows."""
    if len(dataset.fragment_ids()) < int(dataset.get_version()["metadata"]["total_fragments"]):
        ((fragment_id, count),) = Counter(
            fragment.fragment_id for fragment in dataset.get_fragments()
        ).most_common(1)
        raise JobError(
            f"{count} fragments of {uri} have the id {fragment_id}, as some old Lance writers left them, so its "
            "row addresses are ambiguous. Copy its rows to a new table with lance.write_dataset, and use that."
        )


def deletion_file_of(fragment: FragmentMetadata) -> str:
    file = fragment.deletion_file
    if file is None:
        return ""
    return f"{file.read_version}-{file.id}"
