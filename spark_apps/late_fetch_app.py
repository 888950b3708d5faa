"""The app for spark-submit. The engine and the job arrive beside it, in one archive on --py-files.

A bundle's arguments name its Python files too, for a submitter that cannot ship any.
"""

import sys
from pathlib import PurePosixPath


def add_missing(py_files: list[str]) -> None:
    shipped = {PurePosixPath(path).name for path in sys.path}
    if py_files and PurePosixPath(py_files[0]).name not in shipped:
        from pyspark.sql import SparkSession

        for uri in py_files:
            SparkSession.builder.getOrCreate().sparkContext.addPyFile(uri)


if __name__ == "__main__":
    add_missing(sys.argv[1:])
    from lance_late_fetch.spark.app import main

    if code := main():  # Databricks takes even sys.exit(0) for a failure
        sys.exit(code)
