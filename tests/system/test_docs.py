"""The manual's examples run, and what it points to exists."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import lance
import pytest

from tests.support.engine import crawl
from tests.support.manual import PAGES, ROOT, examples


def test_command_line_example(tmp_path):
    crawl(tmp_path / "crawl.lance", ["2026-01-03", "2026-01-04"])
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    (script,) = examples("docs/reference.md", "sh")
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert "Late: crawl.html" in done.stdout, done.stderr
    assert "version 1" in done.stdout.splitlines()[-1]
    assert lance.dataset(tmp_path / "top.lance").count_rows() == 3


@pytest.mark.slow
def test_first_dag_and_the_pages_that_build_on_it(tmp_path):
    later = {
        "new-data": "pages_per_url",
        "operations": "maintain_tables",
        "backfills": "first_seen",
        "deployment": "staged",
    }
    script = examples("docs/first-dag.md", "sh") + examples("docs/new-data.md", "sh") * 2
    for page, dag in later.items():
        (tmp_path / f"{dag}.py").write_text(*examples(f"docs/{page}.md", "python"))
        script.append(f'mv {dag}.py "$AIRFLOW_HOME/dags"; airflow dags test {dag}\n')
    script += [*examples("docs/backfills.md", "sh"), *examples("docs/sources.md", "sh")]
    (images := tmp_path / "lake" / "images").mkdir(parents=True)
    for name in ("a.png", "b.png"):
        shutil.copy(ROOT / "docs" / "calendar.png", images / name)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", "".join(script)],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    for said in (
        "Late: crawl.html stays out of the shuffle",
        "No rows: ds=2026-01-03",
        "newest.lance has 200 rows",
        "has no rows that",
        "Compacted 0",
        "Published 2 partitions with 500 rows",
        "0 rows  up to date",
    ):
        assert said in done.stdout
    rows = {
        name: lance.dataset(tmp_path / "lake" / f"{name}.lance").count_rows()
        for name in ("counts", "urls", "sorted", "images")
    }
    assert rows == {"counts": 100, "urls": 1000, "sorted": 1000, "images": 1}
    assert "1,000 rows" in (tmp_path / "urls.html").read_text()


def test_troubleshooting_quotes_real_errors():
    code = "".join(
        path.read_text()
        for folder in ("airflow_lance", "spark_apps")
        for path in (ROOT / folder).rglob("*.py")
    )
    quoted = re.findall(
        r"^\| `([^`]+)`",
        (ROOT / "docs/operations.md").read_text().split("| The error says")[1].split("| What you see")[0],
        re.MULTILINE,
    )
    assert len(quoted) > 10
    assert [words for words in quoted if words not in re.sub(r'"\s+f?"', "", code)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text, tests = page.read_text(), "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    assert [
        link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()
    ] == []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
    assert [
        name
        for name in re.findall(r"`(test_\w+)`", text)
        if f"def {name}(" not in tests and name != "test_uri"
    ] == []
