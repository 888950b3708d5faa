"""DuckDB's way, through its Lance extension. It imports neither pylance nor pyarrow, which would slow its start."""

import json
import sys
import time

import duckdb
import duckdb_extensions

from benchmarks.jobs import JOBS, LARGE_JOINS, SHUFFLE_SEED, Job
from benchmarks.trial import Trial


def query(database: duckdb.DuckDBPyConnection, job: Job, trial: Trial) -> str:
    """Returns the fastest form that we have found for the job.

    The best rows are found first and the table is semi-joined with them, because a window would hold all heavy values.
    As in Daft, DuckDB's own hash stands in for `md5`. A join also lists the labels' ids in a filter, which the
    extension hands to Lance, so that only those rows' values are read. A filter and a shuffle are the plain query.
    """
    table = _table(trial, "t")
    if job.best_per:
        key = "hash(value)" if job.hashes_value else job.best_per
        winners = f"SELECT arg_max(id, score) AS id FROM {table} GROUP BY {key}"
        return f"SELECT * FROM {table} SEMI JOIN ({winners}) USING (id)"
    if job.labels:
        labels = _table(trial, job.labels)
        [(ids,)] = database.sql(f"SELECT string_agg(id, ', ') FROM {labels}").fetchall()
        return f"SELECT * FROM {table} JOIN {labels} USING (id) WHERE id IN ({ids})"
    if job.is_shuffle:
        return f"SELECT * FROM {table} ORDER BY hash(id, {SHUFFLE_SEED})"
    return f"SELECT * FROM {table} WHERE {job.where}"


def large_join(trial: Trial) -> str:
    return f"WITH a AS (FROM {_table(trial, 'a')}), b AS (FROM {_table(trial, 'b')}) {LARGE_JOINS[trial.job]}"


def connect(trial: Trial) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect()
    # The extension comes from PyPI, and nothing is to be downloaded.
    database.execute("SET autoinstall_known_extensions = false")
    database.execute("SET preserve_insertion_order = false")
    database.execute(f"SET temp_directory = {_quoted(f'{trial.scratch}/spill')}")
    duckdb_extensions.import_extension("lance", con=database)
    database.execute("LOAD lance")
    if trial.storage_options:
        options = ", ".join(f"{key} {_quoted(value)}" for key, value in trial.storage_options.items())
        database.execute(f"CREATE SECRET (TYPE lance, PROVIDER config, SCOPE 's3://', {options})")
    return database


def _table(trial: Trial, name: str) -> str:
    return _quoted(f"{trial.data}/{name}.lance")


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def main() -> None:
    trial = Trial(**json.loads(sys.argv[1]))
    database = connect(trial)
    start = time.perf_counter()
    sql = large_join(trial) if trial.job in LARGE_JOINS else query(database, JOBS[trial.job], trial)
    database.execute(f"COPY ({sql}) TO {_quoted(trial.target)} (FORMAT lance, MODE 'overwrite')")
    trial.report(time.perf_counter() - start)


if __name__ == "__main__":
    main()
