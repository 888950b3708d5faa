"""Makes the archives of damaged indexes in tests/table/fixtures. Run it with pylance 10.0.0, and with 0.20.0."""

import tarfile
import tempfile
from pathlib import Path

import lance
import pyarrow as pa


def rows(ids, days="012"):
    return pa.table({"id": ids, "ds": [f"d{days[n % len(days)]}" for n in ids]})


with tempfile.TemporaryDirectory() as folder:
    if lance.__version__ == "10.0.0":
        table = lance.write_dataset(
            rows(range(120)), folder, max_rows_per_file=40, enable_stable_row_ids=True
        )
        table.create_scalar_index("ds", "ZONEMAP")
        table.optimize.compact_files()
        lance.write_dataset(rows(range(120, 126)), folder, mode="append")
    else:
        table = lance.write_dataset(
            rows(range(120)).append_column("other", [range(120)]), folder, max_rows_per_file=40
        )
        table.create_scalar_index("ds", "BTREE")
        table.merge_insert("id").when_matched_update_all().execute(rows(range(0, 30, 3), "1"))
    fixture = Path(__file__).parents[1] / "table" / "fixtures" / f"pylance-{lance.__version__}.tar.gz"
    with tarfile.open(fixture, "w:gz") as archive:
        archive.add(folder, ".")
