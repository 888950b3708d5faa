"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENGINE = ROOT / "spark_apps" / "lance_late_fetch"
SPARK = ("pyspark", "py4j", "lance_late_fetch.spark", "lance_late_fetch.catalyst")
AIRFLOW = ("airflow", "airflow_lance", "click", "psutil", "pydantic")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        (list(ENGINE.glob("spec/*.py")), (*AIRFLOW, *SPARK, "lance", "pyarrow", "lance_late_fetch.table")),
        (list(ENGINE.glob("table/*.py")), (*AIRFLOW, *SPARK)),
        (list(ENGINE.glob("catalyst/*.py")), (*AIRFLOW, "lance_late_fetch.spark")),
        (list(ENGINE.glob("spark/*.py")), AIRFLOW),
        (list(ROOT.glob("airflow_lance/**/*.py")), SPARK),
    ],
    ids=["values", "storage", "catalyst", "spark", "provider"],
)
def test_layer(files, forbidden):
    assert files
    prefixes = tuple(f"{name}." for name in forbidden)
    assert [
        (path.name, name) for path in files for name in imports(path) if f"{name}.".startswith(prefixes)
    ] == []


def test_only_the_catalyst_package_touches_the_jvm():
    outside = [path for path in ENGINE.rglob("*.py") if path.parent.name != "catalyst"]
    assert [
        path.name for path in outside if any(f"._j{name}" in path.read_text() for name in ("df", "vm", "s"))
    ] == []


def test_parsing_a_dag_loads_neither_lance_arrow_nor_spark():
    code = "import sys, airflow_lance.operators, airflow_lance.sensors, airflow_lance.report.plugin; print(*{'lance', 'pyarrow', 'pyspark'} & set(sys.modules))"
    assert (
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.strip()
        == ""
    )
