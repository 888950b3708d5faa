"""The benchmark's tables, each as Lance and as Parquet."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

#: Where Debian's postgresql-doc and openjdk-17-doc packages put their pages.
DEBIAN_PAGES = (Path("/usr/share/doc/postgresql-doc-15"), Path("/usr/share/doc/openjdk-17-jre-headless/api"))
FOLDER = Path(tempfile.gettempdir(), "lance-benchmark")
DAYS = 30
IMAGE_FRAGMENTS = 4

_KEYS_PER_ROW = 0.45  # drawn at random, this leaves 40% of the rows with a key of their own
_BATCH_BYTES = 32_000_000
_FRAGMENT_BYTES = 256_000_000
_IMAGE_BYTES = 200_000
_DIMENSIONS = 768
#: The table, a result, and what the way spills.
_DISK_PER_BYTE = {"crawl": 0.3, "images": 1.5, "embeddings": 3}
#: The other Spark ways also need the copy in Parquet, and shuffle heavy values.
_DISK_PER_BYTE_WITH_SPARK_WAYS = {"crawl": 1.0, "images": 3, "embeddings": 5}

Values = Callable[[np.random.Generator, int], pa.Array]


def tables(
    root: Path,
    kind: str,
    gb: float,
    pages: tuple[Path, ...],
    fragments: int | None = None,
    with_spark_ways: bool = False,
) -> Path:
    """Returns the folder with a table and its labels, and writes them if they are missing."""
    folder = root.absolute() / f"{kind}-{gb:g}-{fragments or 'default'}"
    if not (folder / "skewed.parquet").exists():
        root.mkdir(parents=True, exist_ok=True)
        disk_per_byte = _DISK_PER_BYTE_WITH_SPARK_WAYS if with_spark_ways else _DISK_PER_BYTE
        needed = gb * 1e9 * disk_per_byte[kind]
        if shutil.disk_usage(root).free < needed:
            raise click.ClickException(
                f"{root} needs {needed / 1e9:.0f} GB free. Use --folder, or fewer --gb."
            )
        shutil.rmtree(folder, ignore_errors=True)
        write_table(folder, kind, gb * 1e9, pages, fragments)
    return folder


def link(original: Path, copy: Path) -> None:
    """Copies a table without copying its data files, which never change."""
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(original, copy, ignore=shutil.ignore_patterns("data"))
    shutil.copytree(original / "data", copy / "data", copy_function=os.link)


def load_into_memory(folder: Path) -> None:
    """Reads the Lance tables once, so that no way pays for the one before it having emptied the page cache."""
    for path in folder.glob("*.lance/data/*"):
        path.read_bytes()


def size_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def read_pages(folders: tuple[Path, ...]) -> pa.Array:
    paths = sorted(
        {path.resolve() for folder in folders for path in folder.rglob("*.html") if path.is_file()}
    )
    if not paths:
        raise FileNotFoundError(
            f"No HTML under {folders}. Install postgresql-doc and openjdk-17-doc, or use --pages."
        )
    return pa.array([path.read_text(errors="replace") for path in paths])


def write_table(folder: Path, kind: str, size: float, pages: tuple[Path, ...], fragments: int | None) -> None:
    """Columns id, ds, url and score are light, and `value` is heavy."""
    values: Values
    if kind == "crawl":
        html = read_pages(pages)
        width = html.nbytes / len(html)

        def values(chance: np.random.Generator, count: int) -> pa.Array:
            # A comment makes as many different pages as there are URLs.
            variants = chance.integers(0, max(1, int(size / width * _KEYS_PER_ROW)), count)
            comments = pc.binary_join_element_wise("<!-- ", pa.array(variants).cast(pa.string()), " -->", "")
            return pc.binary_join_element_wise(html.take(variants * 7919 % len(html)), comments, "")

    elif kind == "images":
        width, fragments = _IMAGE_BYTES, fragments or IMAGE_FRAGMENTS

        def values(chance: np.random.Generator, count: int) -> pa.Array:
            return pa.array([chance.bytes(_IMAGE_BYTES) for _ in range(count)])

    else:
        width = 4 * _DIMENSIONS

        def values(chance: np.random.Generator, count: int) -> pa.Array:
            return pa.FixedSizeListArray.from_arrays(
                chance.random(count * _DIMENSIONS, np.float32), _DIMENSIONS
            )

    rows = int(size / width)
    schema = next(_batches(1, 1, values)).schema
    folder.mkdir(parents=True)
    reader = pa.RecordBatchReader.from_batches(schema, _batches(rows, int(_BATCH_BYTES / width), values))
    per_fragment = math.ceil(rows / (fragments or math.ceil(size / _FRAGMENT_BYTES)))
    lance.write_dataset(reader, folder / "t.lance", max_rows_per_file=per_fragment)
    _write_labels(folder, rows)


def write_parquet(folder: Path) -> None:
    table, partial = lance.dataset(folder / "t.lance"), folder / "partial"
    partial.mkdir(exist_ok=True)
    for fragment in table.get_fragments():
        path = partial / f"{fragment.fragment_id:06}.parquet"
        with pq.ParquetWriter(
            path, table.schema, use_dictionary=["ds"], write_statistics=["id", "ds"]
        ) as writer:
            for batch in fragment.to_batches(batch_size_bytes=_BATCH_BYTES, batch_readahead=2):
                writer.write_batch(batch)
    partial.rename(folder / "t.parquet")


def _batches(rows: int, step: int, values: Values) -> Iterator[pa.RecordBatch]:
    chance = np.random.default_rng(0)
    for start in range(0, rows, step):
        ids = np.arange(start, min(start + step, rows))
        keys = chance.integers(0, max(1, int(rows * _KEYS_PER_ROW)), len(ids))
        yield pa.record_batch(
            {
                "id": ids,
                "ds": [f"2026-01-{day + 1:02}" for day in ids * DAYS // rows],
                "url": [f"https://example.com/page/{key}" for key in keys],
                "score": chance.random(len(ids)),
                "value": values(chance, len(ids)),
            }
        )


def _write_labels(folder: Path, rows: int) -> None:
    chance, hits, first = np.random.default_rng(1), rows // 5, rows // IMAGE_FRAGMENTS
    crowded = hits * 9 // 10
    chosen = {
        "few": chance.choice(rows, max(1, rows // 50), replace=False),
        "even": chance.choice(rows, hits, replace=False),
        "skewed": np.concatenate(
            [
                chance.choice(first, crowded, replace=False),
                first + chance.choice(rows - first, hits - crowded, replace=False),
            ]
        ),
    }
    for name, ids in chosen.items():
        labels = pa.table({"id": ids, "label": ids % 10})
        lance.write_dataset(labels, folder / f"{name}.lance")
        pq.write_table(labels, folder / f"{name}.parquet")
