"""Each part of the code imports only what is listed here, so imports point one way."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.manual import ROOT

ENGINE, PROVIDER = ROOT / "spark_apps" / "lance_late_fetch", ROOT / "airflow_lance"
PLAIN = "errors spec __version__"
DATA = f"{PLAIN} lance numpy pyarrow"

#: A folder or file of the engine → the parts of the engine and the libraries that it may import.
IN_THE_ENGINE = {
    "__init__": "spec supported api",
    "errors": "",
    "archive": "",
    "user_code": "errors",
    "supported": "errors lance",
    "spec": f"{PLAIN} user_code",
    "driver_protocol": PLAIN,
    "arrow": "errors numpy pyarrow",
    "table": f"{DATA} lance_namespace",
    "reading": f"{DATA} arrow table",
    "changes": f"{DATA} table reading",
    "writing": f"{DATA} user_code arrow table reading",
    "loading": f"{DATA} cramjam arrow table reading writing",
    "commit": f"{DATA} table changes",
    "task_place": "errors",
    "quick_import": "",
    "keeping": f"{DATA} arrow table reading writing",
    "calling": f"{DATA} user_code task_place arrow table reading writing keeping",
    "takedowns": f"{DATA} table reading changes writing commit",
    "modes": f"{DATA} user_code arrow table reading changes writing commit takedowns keeping calling",
    "maintenance": f"{DATA} arrow table reading changes commit takedowns freshness",
    "freshness": f"{DATA} arrow table reading changes commit",
    "runner": f"{PLAIN} lance driver_protocol table reading commit modes freshness",
    "catalyst": f"{PLAIN} pyarrow pyspark py4j arrow reading",
    "spark": f"{PLAIN} numpy pyarrow pyspark py4j archive user_code supported driver_protocol arrow table reading changes writing loading commit takedowns keeping calling task_place quick_import modes runner catalyst",
    "verbs": f"{PLAIN} user_code table commit freshness maintenance",
    "api": f"{PLAIN} pyarrow pyspark supported arrow table reading runner catalyst spark verbs",
}
#: The same for the provider. Its own parts start with a dot.
IN_THE_PROVIDER = {
    "__init__": "",
    "provider_info": "",
    "store_options": PLAIN,
    "flags": "verbs",
    "mending": f"{PLAIN} verbs .flags",
    "arguments": f"{PLAIN} user_code verbs airflow .templated",
    "templated": f"{PLAIN} verbs airflow jinja2 pydantic",
    "attempts": f"{PLAIN} airflow",
    "pinning": "airflow .attempts .templated",
    "lineage": f"{PLAIN} table airflow openlineage",
    "hooks": f"{PLAIN} table airflow lance .store_options",
    "triggers": f"{PLAIN} changes airflow asgiref .hooks",
    "assets": f"{PLAIN} airflow .triggers",
    "launchers": f"{PLAIN} archive driver_protocol supported table airflow psutil",
    "report": f"{PLAIN} user_code table commit runner airflow fastapi starlette jinja2 pydantic sqlalchemy .attempts",
    "operators": f"{PLAIN} driver_protocol table changes freshness runner verbs airflow jinja2 .pinning .mending .arguments .assets .attempts .hooks .launchers .lineage .report .templated",
    "plugin": "airflow .operators .report",
    "sensors": f"{PLAIN} airflow .operators .pinning .templated .triggers",
    "cli": f"{PLAIN} user_code quick_import table commit runner verbs click lance pyarrow .flags .mending .launchers .report",
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def part(names):
    return {"lance_late_fetch": ".".join(names[1:2]), "airflow_lance": "." + ".".join(names[1:2])}.get(
        names[0], names[0]
    )


@pytest.mark.parametrize(
    ("root", "allowed", "mark"), [(ENGINE, IN_THE_ENGINE, ""), (PROVIDER, IN_THE_PROVIDER, ".")]
)
def test_imports_are_allowed(root, allowed, mark):
    owners = {path: Path(path.relative_to(root).parts[0]).stem for path in root.rglob("*.py")}
    assert set(owners.values()) == allowed.keys()
    assert [
        (str(path.relative_to(root)), ".".join(names))
        for path, owner in owners.items()
        for names in imports(path)
        if part(names) not in {mark + owner, *allowed[owner].split(), *sys.stdlib_module_names}
    ] == []


def engine_files_with(*texts):
    found = (path for path in ENGINE.rglob("*.py") if any(text in path.read_text() for text in texts))
    return {str(path.relative_to(ENGINE)) for path in found}


def test_only_the_catalyst_package_touches_the_jvm():
    assert {Path(name).parts[0] for name in engine_files_with("._jdf", "._jvm", "._js")} == {"catalyst"}


def calls_constructor(node):
    """Whether it calls one of Spark SQL's classes, or names one for a later call."""
    if isinstance(node, ast.Call):
        cls = node.func
    elif isinstance(node, ast.Assign | ast.NamedExpr | ast.Return):
        cls = node.value
    else:
        return False
    if not isinstance(cls, ast.Call):
        return False
    finder = ast.unparse(cls.func).removeprefix("jvm.")
    if finder == "java_class":
        name = cls.args[0]
        return not isinstance(name, ast.Constant) or name.value.startswith("org.apache.spark.sql")
    return finder == "catalyst"


def test_only_jvm_new_builds_catalysts_nodes():
    builders = {
        (path.name, getattr(definition, "name", None))
        for path in (ENGINE / "catalyst").rglob("*.py")
        for definition in ast.parse(path.read_text()).body
        if any(map(calls_constructor, ast.walk(definition)))
    }
    assert builders == {("jvm.py", "catalyst"), ("jvm.py", "new")}


def test_one_module_names_the_files_beside_a_table():
    assert engine_files_with('"_airflow_lance') == {"table/layout.py"}


def test_one_module_reads_lances_operations():
    assert engine_files_with("transaction.operation") == {
        "table/effects.py",
        "writing/fragments.py",
    }  # its own


def test_parsing_a_dag_loads_neither_lance_arrow_nor_spark():
    code = "import sys, airflow_lance.operators, airflow_lance.sensors, airflow_lance.plugin; print(*{'lance', 'pyarrow', 'pyspark'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ""


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [
        path.parent.relative_to(root.parent)
        for root in (ENGINE, PROVIDER)
        for path in root.rglob("__init__.py")
    ]
    assert {".".join(folder.parts) for folder in folders} <= set(listed)
