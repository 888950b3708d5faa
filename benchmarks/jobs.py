"""The benchmark's jobs. Every way imports this file, so it imports no library."""

from dataclasses import dataclass

SHUFFLE_SEED = 42
SHUFFLE_ORDER = f"xxhash64(id, {SHUFFLE_SEED})"


@dataclass(frozen=True)
class Job:
    table: str
    #: Keep the best-scored row for each value of this.
    best_per: str | None = None
    #: Join with this table of labels.
    labels: str | None = None
    #: A filter that Spark, Lance, Daft and DuckDB all read.
    where: str | None = None
    is_shuffle: bool = False
    #: A way that keeps something between runs gets an untimed run first.
    is_second_run: bool = False

    def sql(self, columns: str = "*") -> str:
        clauses = [
            self.labels and "JOIN labels USING (id)",
            self.where and f"WHERE {self.where}",
            self.best_per
            and f"QUALIFY row_number() OVER (PARTITION BY {self.best_per} ORDER BY score DESC) = 1",
            f"ORDER BY {SHUFFLE_ORDER}" if self.is_shuffle else None,
        ]
        return " ".join([f"SELECT {columns} FROM t", *filter(None, clauses)])

    @property
    def hashes_value(self) -> bool:
        return self.best_per == "md5(value)"


JOBS = {
    "best": Job("crawl", best_per="url"),
    "join": Job("crawl", labels="few"),
    "hash": Job("crawl", best_per="md5(value)"),
    "hash_again": Job("crawl", best_per="md5(value)", is_second_run=True),
    "day": Job("crawl", where="ds = '2026-01-15'"),
    "shuffle": Job("embeddings", is_shuffle=True),
    "skewed": Job("images", labels="skewed"),
    "even": Job("images", labels="even"),
}

#: The queries of `benchmarks.large_join`, which Spark and DuckDB both read.
LARGE_JOINS = {
    "aggregate": "SELECT count(*) AS matches, sum(x + y) AS total FROM a JOIN b USING (k)",
    "rows": "SELECT k, x, y FROM a JOIN b USING (k)",
}
