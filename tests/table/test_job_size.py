"""Which bytes count when the JVM's options are chosen."""

import random

import lance
import pyarrow as pa
import pytest

from lance_late_fetch.runner import Runner
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import Overwrite
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store


@pytest.mark.parametrize(
    ("columns", "is_counted"),
    [
        ("*", False),
        ("MD5( t.page ), length(page), sha2(page, 256)", False),
        ("md5(page), upper(page)", True),
        ("md5(lower(page))", True),
        ("sha2(page, 512)", True),
    ],
)
def test_heavy_column_counts_only_if_the_jvm_may_get_it(tmp_path, monkeypatch, columns, is_counted):
    monkeypatch.setattr("lance_late_fetch.runner.size._FEWEST_BYTES", 0)
    chance = random.Random(0)
    source = Store.at(str(tmp_path / "t"))
    lance.write_dataset(pa.table({"page": [chance.randbytes(1000) for _ in range(100)]}), source.uri)
    query = Query({"t": pin_version(source)}, f"SELECT {columns} FROM t")
    job = Job(query, Target(Store.at(str(tmp_path / "out")).table, Overwrite()))
    size = Runner(job, Credentials()).prepare().size
    assert (size.stored_bytes >= 100_000) == is_counted
