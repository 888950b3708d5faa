"""Random histories, by this product and by pylance, of a bucketed table and of its plain twin.

`python -m tests.support.buckets HISTORIES [--spark]` plays more of them than the tests do.
"""

import random
import sys
import tempfile
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import lance
import pyarrow as pa

from lance_late_fetch import runner
from lance_late_fetch.arrow.spark_hash import buckets_of
from lance_late_fetch.errors import JobError
from lance_late_fetch.maintenance import maintain
from lance_late_fetch.reading.bucket_layout import TooMixed, bucket_layout
from lance_late_fetch.reading.buckets import Buckets
from lance_late_fetch.reading.scan import Form, Scan, ScanColumn, Tally
from lance_late_fetch.reading.source import Source, Table
from lance_late_fetch.spec.job import Job, Target
from lance_late_fetch.spec.modes import AddIncrement, Overwrite, ReplacePartition, Upsert
from lance_late_fetch.spec.new_table import NewTable
from lance_late_fetch.spec.query import Query
from lance_late_fetch.spec.reads import Selection
from lance_late_fetch.spec.secrets import Credentials
from lance_late_fetch.table.fragments import fragments_of
from lance_late_fetch.table.pins import pin_version
from lance_late_fetch.table.store import Store
from tests.support.changes import delete
from tests.support.without_spark import LocalLauncher

_TEXTS = ["", "a", "ab", "abc", "abcd", "é", "zé€😀", "\uffff", "😀", "a\0", "x" * 41, "A"]
_MOMENT = datetime(1969, 12, 31, 23, 59, 58)


def _around(bits, kind):
    """The type's limits, and the numbers at which another byte is needed."""
    high = 2 ** (bits - 1) - 1
    numbers = [0, 1, -1, 2, 127, 128, -128, -129, 255, 256, 2**31, -(2**31), high, -high - 1]
    return [number for number in numbers if -high - 1 <= number <= high], kind


#: Each type of key, with some values.
KEYS = {
    "int8": _around(8, pa.int8()),
    "int16": _around(16, pa.int16()),
    "int32": _around(32, pa.int32()),
    "int64": _around(64, pa.int64()),
    "uint8": ([0, 1, 127, 128, 255], pa.uint8()),
    "uint32": ([0, 1, 2**31, 2**32 - 1, 77], pa.uint32()),
    "uint64": ([0, 1, 127, 128, 2**63 - 1, 2**63, 2**64 - 1], pa.uint64()),
    "bool": ([False, True], pa.bool_()),
    "string": (_TEXTS, pa.string()),
    "large string": (_TEXTS, pa.large_string()),
    "dictionary": (_TEXTS, pa.dictionary(pa.int32(), pa.string())),
    "binary": ([b"", b"\x00", b"\x7f", b"\x80", b"\xff\xfe\xfd", b"\xff" * 9], pa.binary()),
    "fixed binary": ([bytes([n] * 5) for n in (0, 1, 127, 128, 255)], pa.binary(5)),
    "date": ([date(1969, 12, 31), date(1970, 1, 1), date(2026, 1, 1), date(1900, 2, 3)], pa.date32()),
    "timestamp": (
        [_MOMENT.replace(tzinfo=UTC) + timedelta(0, n, n) for n in range(5)],
        pa.timestamp("us", "Asia/Tokyo"),
    ),
    "timestamp in seconds": ([_MOMENT + timedelta(0, n) for n in range(5)], pa.timestamp("s")),
    "duration": ([timedelta(0, n) for n in range(-2, 3)], pa.duration("ms")),
    "short decimal": ([Decimal(n) / 100 for n in _around(32, None)[0]], pa.decimal128(18, 2)),
    "long decimal": ([Decimal(n) for n in _around(90, None)[0]], pa.decimal128(38, 0)),
}
QUERIES = [
    "SELECT a.id, b.id AS other, a.page FROM t a JOIN t b ON {equal} AND a.id % 5 = 0",
    "SELECT a.id, b.id AS other FROM t a FULL JOIN (SELECT * FROM t WHERE ds = 'a') b ON {equal}",
    "SELECT a.id, b.id AS other FROM t a LEFT JOIN (SELECT * FROM plain WHERE id % 9 = 0) b ON {equal}",
    "SELECT {key}, count(*) AS n, min(id) AS id FROM t GROUP BY {key}",
    "SELECT id, page, row_number() OVER (PARTITION BY {key} ORDER BY id) AS n FROM t",
    "SELECT count(*) AS n, max(id) AS id FROM (SELECT * FROM t UNION ALL SELECT * FROM t WHERE ds = 'b') GROUP BY {key}",
    "WITH c AS (SELECT * FROM t) SELECT id FROM c a WHERE NOT EXISTS (SELECT 1 FROM c b WHERE {equal} AND b.id < a.id)",
]


def contents(store, columns=None):
    return Counter(map(repr, store.head().to_table(columns).to_pylist()))


def layout_of(store):
    """None if the buckets cannot be used."""
    head = store.head()
    buckets = Buckets.of(head.schema)
    try:
        return buckets and bucket_layout(head, buckets, fragments_of(head))
    except TooMixed:
        return None


def require_true_layout(store):
    """Scans each bucket as a worker would. Returns how the rows lie."""
    layout = layout_of(store)
    if layout is None:
        return "no buckets"
    table = Table(pin_version(store), store)
    columns = Source("t", table).columns
    wanted = tuple(ScanColumn(Form.VALUE, columns[name]) for name in ["id", *layout.buckets.names])
    scan = Scan(table, wanted, None, None, layout.buckets.count, 1, 1 << 20, layout=layout)
    ids = []
    for bucket in range(scan.tasks):
        rows = pa.Table.from_batches(scan.read(bucket, Tally()), scan.schema)
        keys = [column.combine_chunks() for column in rows.columns[1:]]
        assert set(buckets_of(keys, scan.tasks)) <= {bucket}
        in_order = [
            [(value is not None, value) for value in row]
            for row in zip(*(key.to_pylist() for key in keys), strict=True)
        ]
        assert not layout.is_sorted or in_order == sorted(in_order)
        ids += rows[0].to_pylist()
    assert sorted(ids) == sorted(store.head().to_table(["id"])["id"].to_pylist())
    return "mixed" if layout.mixed else "sorted" if layout.is_sorted else "unsorted"


class Twins:
    def __init__(self, folder, seed, engine=None):
        self.chance = random.Random(seed)
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.engine = engine
        self.values, self.kind = list(KEYS.values())[seed % len(KEYS)]
        self.key = self.chance.choice([["k"], ["k"], ["k", "part"]])
        self.stores = self.bucketed, self.plain = [
            Store.at(f"{folder}/{name}") for name in ("bucketed", "plain")
        ]
        self.last_id = 0
        stable = self.chance.random() < 0.3
        version = self.chance.choice(["2.0", "2.1", None])
        rows = self.new_rows(60, "a")
        for store, buckets in zip(
            self.stores, ([self.key, self.chance.choice([1, 2, 3, 4])], []), strict=True
        ):
            self.publish(store, rows, Overwrite(new_table=NewTable(None, stable, version, *buckets)))

    def new_rows(self, count, ds, ids=None):
        if ids is None:
            ids = range(self.last_id, self.last_id + count)
            self.last_id += count
        keys = self.chance.choices([None, *self.values], k=len(ids))
        return pa.table(
            {
                "page": pa.array(
                    [f"{number} {self.chance.random()}".ljust(600, ".") for number in ids], pa.string()
                ),
                "k": pa.array(keys, self.kind),
                "id": pa.array(ids, pa.int64()),
                "part": pa.array(self.chance.choices([None, 1, 2], k=len(ids)), pa.int32()),
                "ds": pa.array([ds] * len(ids), pa.string()),
            }
        )

    def publish(self, store, rows, mode):
        source = Store.at(tempfile.mkdtemp(dir=self.folder))
        lance.write_dataset(rows, source.uri)
        job = Job(Query({"t": pin_version(source)}, "SELECT * FROM t"), Target(store.table, mode))
        if self.engine and store is self.bucketed:
            return self.engine.publish(job)
        return runner.run(job, Credentials(), LocalLauncher())

    def step(self):
        """Does the same to both tables. Returns its name, and whether it keeps the buckets."""
        chance = self.chance
        new = self.new_rows(chance.choice([2, 30]), chance.choice("abc"))
        ds = new["ds"][0].as_py()
        changed = self.new_rows(0, ds, chance.sample(range(self.last_id), 5))
        some = f"id % {chance.choice([3, 17, 50])} = {chance.randrange(3)}"
        version = chance.choice(
            [{}, {"target_rows_per_fragment": 11}, {"compaction_mode": "try_binary_copy"}]
        )
        ours = {
            "day": lambda store: self.publish(store, new, ReplacePartition({"ds": ds})),
            "another day": lambda store: self.publish(
                store, new.drop_columns("ds"), ReplacePartition({"ds": f"d{self.last_id}"})
            ),
            "upsert": lambda store: self.publish(store, changed, Upsert(["id"], missing_columns="null")),
            "upsert that keeps": lambda store: self.publish(
                store, changed.drop_columns("k"), Upsert(["id"], missing_columns="keep")
            ),
            "delete": lambda store: delete(store, some),
            "maintain": lambda store: maintain(
                store, compaction=version, update_indexes=True, keep_versions_for=None
            ),
            "pylance's delete": lambda store: store.head().delete(some),
            "index": lambda store: store.head().create_scalar_index("id", "BTREE"),
        }
        others = {
            "append": lambda store: lance.write_dataset(new, store.uri, mode="append"),
            "update": lambda store: store.head().update({"part": "2"}, some),
            "merge": lambda store: store.head().merge_insert("id").when_matched_update_all().execute(changed),
            "merge of the key": lambda store: (
                store.head().merge_insert("id").when_matched_update_all().execute(changed.select(["k", "id"]))
            ),
            "compact": lambda store: store.head().optimize.compact_files(),
            "replace the key": self.replace_the_key,
            "overwrite": lambda store: self.publish(
                store, store.head().to_table(), Overwrite(allow_empty=True)
            ),
        }
        actions = ours if chance.random() < 0.7 else others
        name = chance.choice(list(actions))
        for store in self.stores:
            actions[name](store)
        return name, name in ours

    def replace_the_key(self, store):
        """Other values take its name and its metadata. The old file stays, for the other columns."""
        head = store.head()
        field = head.schema.field("k")
        ids = head.to_table(["id"])["id"].to_pylist()
        values = pa.array([self.values[number % len(self.values)] for number in ids], self.kind)
        head.drop_columns(["k"])
        if ids:
            head.add_columns(pa.table([values], pa.schema([field])))
        else:
            head.add_columns(field)

    def follow(self):
        """Increments and skip_unchanged treat both alike. An index finds what a scan finds."""
        outcomes = []
        skipped = []
        for store in self.stores:
            pin = pin_version(store)
            copy = Store.at(f"{store.uri}-copy")
            job = Job(
                Query({"t": pin}, "SELECT * FROM t"),
                Target(copy.table, Overwrite(skip_unchanged=True, allow_empty=True)),
                settings="any",
            )
            skipped.append(runner.run(job, Credentials(), LocalLauncher(reads=[Selection()])).was_up_to_date)
            assert contents(copy, ["id", "k", "page"]) == contents(store, ["id", "k", "page"])
            added = Store.at(f"{store.uri}-added")
            job = Job(
                Query({"t": pin.starting("target")}, "SELECT * FROM t"), Target(added.table, AddIncrement())
            )
            try:
                runner.run(job, Credentials(), LocalLauncher())
                outcomes.append(contents(added, ["id", "page"]))
            except JobError:
                outcomes.append(None)
            found = [
                store.head().to_table(["id", "page"], "id < 40", use_scalar_index=use).sort_by("id")
                for use in (True, False)
            ]
            assert found[0] == found[1]
        assert None in outcomes or outcomes[0] == outcomes[1]
        return Counter({"refused" if None in outcomes else "followed": 1, "skipped": skipped[0]})

    def ask(self):
        """Returns whether the query has used the buckets."""
        equal = " AND ".join(f"a.{name} = b.{name}" for name in self.key)
        sql = self.chance.choice(QUERIES).format(key=", ".join(self.key), equal=equal)
        plain = self.plain.head()
        found, expected = (
            Counter(map(repr, self.engine.result(sql, t=store.head(), plain=plain).to_pylist()))
            for store in self.stores
        )
        assert found == expected, sql
        return "Buckets: " in str(self.engine.explain(sql, t=self.bucketed.head(), plain=plain))


def play(folder, seed, steps, engine=None):
    """Returns a count of what it has met. With an engine, Spark writes the buckets and answers queries."""
    twins = Twins(folder, seed, engine)
    met = Counter()
    lies = require_true_layout(twins.bucketed)
    assert lies == "sorted"
    for step in range(steps):
        was_in_buckets = lies in ("sorted", "unsorted")
        name, keeps_buckets = twins.step()
        assert contents(twins.bucketed) == contents(twins.plain), name
        lies = require_true_layout(twins.bucketed)
        if name == "overwrite" or (was_in_buckets and keeps_buckets):
            assert lies in ("sorted", "unsorted"), name
        met[lies] += 1
        if engine and step % 2:
            met["asked with buckets"] += twins.ask()
        if not engine and twins.chance.random() < 0.5:
            met += twins.follow()
    return met


def main(histories, *flags):
    spark = None
    if "--spark" in flags:
        from pyspark import SparkConf

        from lance_late_fetch.spark.driver.session import start_session

        conf = SparkConf().setMaster("local[2]").set("spark.sql.shuffle.partitions", "2")
        spark = start_session(conf.set("spark.sql.autoBroadcastJoinThreshold", "-1"))
    met = Counter()
    for seed in range(int(histories)):
        with tempfile.TemporaryDirectory() as folder:
            engine = None
            if spark:
                from tests.support.engine import Engine

                engine = Engine(spark, Path(folder))
            met += play(folder, seed, 8 if spark else 12, engine)
        print(seed, dict(met), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
