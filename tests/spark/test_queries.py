"""Each query gives what plain Spark gives, and keeps late what it can."""

import random

import lance
import pyarrow as pa
import pytest

from lance_late_fetch.catalyst import metrics
from lance_late_fetch.errors import JobError
from tests.support.engine import crawl, page, rows

HTML, IMAGE, BODY = "t.html", "t.image", "u.body"
BOTH = [HTML, IMAGE]
BEST = "QUALIFY row_number() OVER (PARTITION BY {} ORDER BY score DESC, id) = 1"

QUERIES = [
    ("SELECT * FROM t", BOTH),
    ("SELECT id, url FROM t WHERE score > 0.5", []),
    ("SELECT html FROM t WHERE ds = 'b' AND id % 2 = 0", [HTML]),
    ("SELECT html AS a, html AS b, id FROM t WHERE url IS NULL OR id IN (3, 5, 8)", [HTML]),
    (f"SELECT * FROM t {BEST.format('url')}", BOTH),
    (f"SELECT * FROM t {BEST.format('md5(html)')}", BOTH),
    (f"SELECT * FROM t {BEST.format('sha2(html, 256), sha1(image)')}", BOTH),
    (f"SELECT * FROM t {BEST.format('xxhash64(lower(trim(html)))')}", BOTH),
    (
        f"SELECT id, html, length(html) n, octet_length(html) b, md5(image) h FROM t {BEST.format('url')}",
        [HTML],
    ),
    (f"SELECT * FROM t {BEST.format('html')}", [IMAGE]),
    ("SELECT * FROM (SELECT *, rank() OVER (PARTITION BY md5(html) ORDER BY id) r FROM t) WHERE r = 1", BOTH),
    ("SELECT id, html, rank() OVER (PARTITION BY ds ORDER BY length(html)) r FROM t", [HTML]),
    ("SELECT id, image, lag(html) OVER (ORDER BY id) before FROM t", [IMAGE]),
    ("SELECT id, html FROM t WHERE html LIKE '%1</p>%' DISTRIBUTE BY url", [HTML]),
    ("SELECT id, html FROM t WHERE length(html) BETWEEN 401 AND 403 DISTRIBUTE BY url", [HTML]),
    ("SELECT id, upper(html) loud, image FROM t WHERE id < 30", [IMAGE]),
    ("SELECT t.*, body, label FROM t JOIN u ON t.id = u.ref", [*BOTH, BODY]),
    ("SELECT t.id, html, body FROM t LEFT JOIN u ON t.id = u.ref", [HTML, BODY]),
    ("SELECT ref, html, body FROM t RIGHT JOIN u ON t.id = u.ref", [HTML, BODY]),
    ("SELECT id, ref, html, body FROM t FULL JOIN u ON t.id = u.ref", [HTML, BODY]),
    ("SELECT * FROM t LEFT SEMI JOIN u ON t.id = u.ref", BOTH),
    ("SELECT * FROM t LEFT ANTI JOIN u ON md5(html) = md5(body)", BOTH),
    ("SELECT id, html, body FROM t CROSS JOIN u WHERE id < 6 AND ref < 20", [HTML, BODY]),
    ("SELECT id, html, label FROM t JOIN u ON html = body", []),
    (
        "SELECT id, xxhash64(body) x, hash(body) h, body IS NULL n, crc32(body) c, length(body) l, body "
        "FROM t LEFT JOIN u ON t.id = u.ref",
        [BODY],
    ),
    ("SELECT id, html FROM t LEFT JOIN u ON t.id = u.ref WHERE body IS NULL", [HTML]),
    ("SELECT a.id, a.html x, b.html y FROM t a FULL JOIN t b ON a.id = b.id + 30", [HTML]),
    (
        "SELECT a.html, b.id FROM t a JOIN t b ON md5(a.html) = md5(b.html) AND a.id < b.id WHERE a.ds = 'a'",
        [HTML],
    ),
    ("SELECT * FROM t JOIN (SELECT url, max(score) score FROM t GROUP BY url) USING (url, score)", BOTH),
    (
        "WITH c AS (SELECT * FROM t WHERE id % 2 = 0) SELECT x.html a, y.html b FROM c x JOIN c y ON x.id = y.id + 2",
        [HTML],
    ),
    (
        "WITH c AS (SELECT * FROM t), d AS (SELECT * FROM c WHERE ds = 'a') SELECT d.* FROM d JOIN c USING (id)",
        BOTH,
    ),
    (
        "WITH c AS (SELECT *, rand() r FROM t) SELECT x.id, x.html FROM c x JOIN c y ON x.id = y.id AND x.r = y.r",
        [],
    ),
    (
        "WITH RECURSIVE n(i) AS (SELECT min(id) FROM t UNION ALL SELECT i + 3 FROM n WHERE i < 6) "
        "SELECT id, html FROM t JOIN n ON id = i",
        [HTML],
    ),
    ("SELECT * FROM t WHERE id IN (SELECT ref FROM u WHERE label = 'x')", BOTH),
    ("SELECT * FROM t WHERE md5(html) NOT IN (SELECT md5(body) FROM u WHERE body IS NOT NULL)", BOTH),
    ("SELECT * FROM t WHERE NOT EXISTS (SELECT 1 FROM u WHERE md5(body) = md5(html))", BOTH),
    ("SELECT * FROM t a WHERE score = (SELECT max(score) FROM t b WHERE b.url = a.url)", BOTH),
    ("SELECT id, html, (SELECT count(*) FROM u) n FROM t WHERE score > (SELECT avg(score) FROM t)", [HTML]),
    ("SELECT id, html, n FROM t, LATERAL (SELECT count(*) n FROM u WHERE ref = id)", [HTML]),
    ("SELECT count(*) n FROM t", []),
    (
        "SELECT ds, count(html) n, sum(length(html)) size, count(DISTINCT md5(html)) kinds FROM t GROUP BY ds",
        [],
    ),
    ("SELECT url, max_by(html, id) html, min_by(image, id) image FROM t GROUP BY url", BOTH),
    ("SELECT md5(html) h, max_by(html, id) FILTER (WHERE ds = 'a') html FROM t GROUP BY md5(html)", [HTML]),
    ("SELECT md5(html) h, any_value(html) html, count(*) n FROM t GROUP BY ALL HAVING count(*) > 1", [HTML]),
    ("SELECT hash(best) h, best FROM (SELECT max_by(html, id) best FROM t WHERE id % 1000 = 999)", [HTML]),
    ("SELECT html, length(html) n, count(*) copies FROM t GROUP BY html", []),
    ("SELECT length(lower(html)) n, count(*) copies FROM t GROUP BY lower(html)", []),
    ("SELECT ds, url, max(html) top FROM t GROUP BY ROLLUP (ds, url)", []),
    ("SELECT * FROM (SELECT url, ds, id FROM t) PIVOT (max(id) FOR ds IN ('a', 'b'))", []),
    ("SELECT DISTINCT ds, html FROM t", []),
    ("SELECT id, html FROM t WHERE ds = 'a' UNION ALL SELECT id, html FROM t WHERE id < 9", [HTML]),
    (
        "SELECT * FROM (SELECT id, html FROM t UNION ALL SELECT ref, body FROM u UNION ALL SELECT -1, NULL) "
        "QUALIFY row_number() OVER (PARTITION BY xxhash64(html) ORDER BY id) = 1",
        [HTML, BODY],
    ),
    ("SELECT html FROM t UNION ALL SELECT 'made up'", []),
    (
        "SELECT md5(html) h, html FROM (SELECT html FROM t UNION ALL SELECT label FROM u) DISTRIBUTE BY h",
        [HTML],
    ),
    (
        "SELECT html, left(html, 9) start, regexp_extract(html, '<p>(.*)</p>') n FROM t DISTRIBUTE BY url",
        [HTML],
    ),
    ("SELECT html FROM t UNION SELECT body FROM u", []),
    ("SELECT html FROM t INTERSECT SELECT body FROM u", []),
    ("SELECT html FROM t EXCEPT ALL SELECT body FROM u", []),
    ("SELECT id, html, explode(tags) tag FROM t DISTRIBUTE BY tag", [HTML]),
    ("SELECT id, html, p, tag FROM t LATERAL VIEW OUTER posexplode(tags) AS p, tag", [HTML]),
    ("SELECT id, named_struct('page', html) s FROM t DISTRIBUTE BY url", []),
    (
        "FROM t |> WHERE ds = 'a' |> EXTEND md5(html) AS h |> JOIN u ON id = ref |> SELECT id, h, html AS page",
        [HTML],
    ),
    ("FROM t |> AGGREGATE max_by(html, id) AS html GROUP BY url", [HTML]),
    ("SELECT * FROM t WHERE id < 0", BOTH),
    ("SELECT * FROM t WHERE false", BOTH),
    ("SELECT * FROM t LIMIT 0", BOTH),
    ("SELECT 1 AS one", []),
]
ORDERED = [
    "SELECT id, html FROM t ORDER BY xxhash64(id, 42)",
    "SELECT html FROM t ORDER BY length(html) DESC, md5(html)",
    "SELECT id, html FROM t ORDER BY score DESC, id LIMIT 17 OFFSET 3",
    "WITH c AS (SELECT * FROM t) FROM c |> ORDER BY id DESC |> SELECT html, url",
]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("sources"), random.Random(7)

    def sometimes(value):
        return None if chance.random() < 0.12 else value

    crawl = [
        {
            "id": number,
            "ds": "abc"[number % 3],
            "url": sometimes(f"u{chance.randrange(25)}"),
            "score": chance.random(),
            "html": sometimes(page(chance.randrange(40))),
            "image": sometimes(chance.randbytes(600)),
            "tags": sometimes(chance.sample("wxyz", chance.randrange(3))),
        }
        for number in range(120)
    ]
    labels = [
        {
            "ref": chance.randrange(150),
            "label": chance.choice("xy"),
            "body": sometimes(page(chance.randrange(30, 60))),
        }
        for _ in range(50)
    ]
    t = lance.write_dataset(pa.Table.from_pylist(crawl), folder / "t", max_rows_per_file=25)
    t.delete("id % 10 IN (1, 2) OR id BETWEEN 50 AND 74")
    u = lance.write_dataset(
        pa.Table.from_pylist(labels), folder / "u", max_rows_per_file=20, enable_stable_row_ids=True
    )
    u.update({"label": "'y'"}, "ref % 7 = 0")
    return {"t": t, "u": u}


@pytest.mark.parametrize(("sql", "late"), QUERIES, ids=[sql[:90] for sql, _ in QUERIES])
def test_query_equals_eager_spark(engine, tables, sql, late, monkeypatch):
    monkeypatch.setattr(
        "lance_late_fetch.spark.tasks.sizing._SMALLEST_TASK_BYTES", 5000
    )  # the path of a large job
    engine.spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "-1")
    assert rows(engine.result(sql, **tables)) == rows(engine.eager(sql, **tables))
    assert engine.receipt.late_columns == late


@pytest.mark.parametrize("sql", ORDERED)
def test_top_level_order_reaches_the_target(engine, tables, sql, monkeypatch):
    monkeypatch.setattr("lance_late_fetch.spark.tasks.sizing._SMALLEST_TASK_BYTES", 1)
    monkeypatch.setattr("lance_late_fetch.spark.tasks.sizing._LARGEST_TASK_BYTES", 5000)
    assert engine.result(sql, **tables).to_pylist() == engine.eager(sql, **tables).to_pylist()
    assert engine.receipt.late_columns == [HTML]
    assert len(engine.dataset.get_fragments()) > 1


def test_explain_says_why_a_column_is_not_late(engine, tables):
    explanation = engine.explain(
        f"SELECT * FROM t WHERE ds = :ds {BEST.format('html')}", {"ds": "a"}, **tables
    )
    text = "\n".join(explanation.lines())
    assert "Late: t.image" in text
    assert "Not late: t.html is shuffled" in text
    assert "hashpartitioning(html" in text
    assert "Lance applies `ds` = 'a'." in text


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT DISTINCT html FROM t",
        "SELECT count(*) n FROM t GROUP BY ROLLUP (html)",
        "SELECT count(DISTINCT html) a, count(DISTINCT url) b FROM t",
        "SELECT id, concat_ws(' ', url, html) joined FROM t ORDER BY id",
        "SELECT html, substr(html, 2) rest FROM t ORDER BY id",
        "SELECT explode(split(html, '<')) part FROM t DISTRIBUTE BY id",
        "SELECT url, max(html) html FROM t GROUP BY url",
        "SELECT url, collect_list(html) pages FROM t GROUP BY url",
        "SELECT id, upper(html) loud FROM t ORDER BY score",
        "SELECT id, html FROM t ORDER BY html LIMIT 3",
        "SELECT label FROM t JOIN u ON html = body",
    ],
)
def test_require_late_fails_with_the_reason(engine, tables, sql):
    engine.spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "-1")
    with pytest.raises(JobError, match=r"t\.html must be late, but it is shuffled, because"):
        engine.explain(sql, require_late=("HTML",), **tables)


def test_require_late_makes_a_light_column_late_and_knows_its_names(engine, tables):
    assert engine.explain(
        "SELECT url FROM t ORDER BY id", require_late=("t.url",), **tables
    ).late_columns == ["t.url"]
    with pytest.raises(JobError, match=r"Did you mean 't\.html'"):
        engine.explain("SELECT * FROM t", require_late=("htlm",), **tables)


@pytest.mark.parametrize(
    ("sql", "columns", "filters", "limit"),
    [
        (
            "SELECT html FROM t WHERE ds = 'a' AND score > 0.5",
            ["ds", "score", "row addresses"],
            ["`ds` = 'a'"],
            None,
        ),
        ("SELECT id FROM t WHERE id > 3 LIMIT 4", ["id"], ["`id` > 3"], 4),
        ("SELECT id FROM t WHERE id % 2 = 0 LIMIT 4", ["id"], ["`id` IS NOT NULL"], None),
        ("SELECT id FROM t ORDER BY id LIMIT 4", ["id"], [], None),
        ("SELECT md5(html) h FROM t", ["md5(html)"], [], None),
        ("SELECT count(*) n FROM t", [], [], None),
    ],
)
def test_scan_reads_only_what_the_plan_needs(engine, tables, sql, columns, filters, limit):
    (scan,) = engine.explain(sql, **tables).scans
    assert (scan.columns, scan.filters, scan.limit) == (columns, filters, limit)


def test_pushed_limit_gives_that_many_matching_rows(engine, tables):
    result = engine.result("SELECT ds, html FROM t WHERE ds = 'b' LIMIT :n", {"n": 11}, **tables)
    assert result["ds"].to_pylist() == ["b"] * 11


@pytest.mark.parametrize(
    ("sql", "part"),
    [
        ("SELECT * FROM t ORDER BY rand(1)", "rand()"),
        ("SELECT *, now() seen FROM t", "now()"),
        (
            "SELECT * FROM t WHERE id IN (SELECT ref FROM u WHERE current_date() > '2020-01-01')",
            "current_date()",
        ),
        ("SELECT * FROM t TABLESAMPLE (50 PERCENT)", "TABLESAMPLE"),
        ("SELECT uuid() u, html FROM t", "uuid()"),
    ],
)
def test_unrepeatable_query_is_pointed_out(engine, tables, sql, part):
    (warning,) = engine.explain(sql, **tables).warnings
    assert warning.startswith(part)


def test_parameters_stay_values(engine, tables):
    hostile = "a' OR '1'='1 ${env:HOME} \\"
    sql = "SELECT id, :text AS text, :n + 1 AS n FROM t WHERE ds = :text OR id = :n"
    assert engine.result(sql, {"text": hostile, "n": 3}, **tables).to_pylist() == [
        {"id": 3, "text": hostile, "n": 4}
    ]


@pytest.mark.parametrize(
    ("order", "shuffles"), [("xxhash64(id, 42)", 1), ("hash(id) DESC, id", 1), ("ds, id", 2)]
)
def test_global_shuffle_is_sorted_straight_into_its_tasks(engine, tmp_path, monkeypatch, order, shuffles):
    monkeypatch.setattr("lance_late_fetch.spark.execution.shuffle._ROWS_PER_FRAGMENT", 100)
    monkeypatch.setattr("lance_late_fetch.spark.execution.shuffle.is_tiny", lambda _: False)
    table = crawl(tmp_path / "t", rows=400)
    sql = f"SELECT id, html FROM t ORDER BY {order}"
    assert engine.result(sql, t=table).to_pylist() == engine.eager(sql, t=table).to_pylist()
    assert [50 < each.physical_rows < 150 for each in engine.dataset.get_fragments()] == [True] * 4
    stages = metrics.stages(engine.spark, engine.receipt.attempt_id)
    assert sum(stage.shuffle_bytes > 0 for stage in stages) == shuffles
