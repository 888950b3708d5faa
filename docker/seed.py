"""Gives the compose stack's S3 store a bucket and a crawl of the last three days, and writes a block list.

It runs at each start of the stack, and adds only the days that the crawl lacks.
"""

import os
import sysconfig
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import S3FileSystem

from airflow_lance.cli.sample_table import append_crawl, read_documents
from airflow_lance.hooks import LanceHook

crawl = LanceHook("lake").store("s3://lake/crawl.lance")
S3FileSystem(
    access_key=crawl.options["aws_access_key_id"],
    secret_key=crawl.options["aws_secret_access_key"],
    region=crawl.options["aws_region"],
    endpoint_override=crawl.options["aws_endpoint"],
    allow_bucket_creation=True,
).create_dir("lake")

table = crawl.open()
present = [] if table is None else table.to_table(["ds"])["ds"].unique().to_pylist()
documents = read_documents(Path(sysconfig.get_path("stdlib")), "*.py")
for ago in (3, 2, 1):
    day = datetime.now(UTC).date() - timedelta(days=ago)
    if day.isoformat() not in present:
        append_crawl(crawl, day.isoformat(), documents[day.toordinal() % 3 :: 3])
pq.write_table(pa.table({"url": ["origin/this.py"]}), os.environ["LANCE_EXAMPLE_BLOCKLIST"])
