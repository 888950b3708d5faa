"""A run keeps the hashes that its scans make. tests/table has the cases that need no Spark."""

from pathlib import Path

import lance

from lance_late_fetch.table import layout
from tests.support.engine import crawl, read, rows

FIRST_SEEN = """
SELECT id, md5(html) AS hash, length(html) AS size FROM t AS new
WHERE ds = :ds AND NOT EXISTS (SELECT 1 FROM t AS old WHERE old.ds < :ds AND md5(old.html) = md5(new.html))
"""


def test_second_run_hashes_only_the_new_day(engine, tmp_path):
    uri = tmp_path / "crawl.lance"
    for day, first in (("a", 0), ("b", 3)):
        source = crawl(uri, day, rows=5, first=first, mode="append" if first else "create")
    engine.explain(FIRST_SEEN, {"ds": "b"}, t=source)
    engine.run(FIRST_SEEN, {"t": source}, parameters={"ds": "b"})
    assert Path(engine.target, layout.HASHES).exists()
    assert not (uri / layout.FOLDER).exists()

    earlier = [uri / "data" / fragment.data_files()[0].path for fragment in source.get_fragments()]
    source = crawl(uri, "c", rows=5, first=6, mode="append")
    expected = rows(engine.eager(FIRST_SEEN, {"ds": "c"}, t=source))
    assert len(expected) == 3
    # A run that hashed the earlier days again would now take their pages for others.
    for path in earlier:
        assert b"<p>" in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(b"<p>", b"<q>"))
    assert rows(engine.eager(FIRST_SEEN, {"ds": "c"}, t=lance.dataset(uri))) != expected
    engine.run(FIRST_SEEN, {"t": source}, parameters={"ds": "c"})
    assert rows(read(engine.target)) == expected
