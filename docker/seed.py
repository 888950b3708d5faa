"""Gives the compose stack's S3 store a bucket and a crawl of the last three days, and writes a block list."""

import os
import sysconfig
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.request import Request, urlopen

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_lance.cli.sample_table import append_crawl, read_documents
from airflow_lance.hooks import LanceHook

crawl = LanceHook("lake").store("s3://lake/crawl.lance")
urlopen(Request(f"{crawl.options['aws_endpoint']}/lake", method="PUT")).close()
if crawl.open() is None:
    documents = read_documents(Path(sysconfig.get_path("stdlib")), "*.py")
    for ago in (3, 2, 1):
        append_crawl(crawl, f"{datetime.now(UTC) - timedelta(days=ago):%F}", documents[ago - 1 :: 3])
pq.write_table(pa.table({"url": ["origin/this.py"]}), os.environ["LANCE_EXAMPLE_BLOCKLIST"])
