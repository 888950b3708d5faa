"""Random histories of a source and its incremental target. Play many with `python -m tests.support.histories`."""

import os
import random
import re
import tempfile
from collections import Counter
from datetime import timedelta
from pathlib import Path

import click
import lance

from lance_late_fetch.errors import JobError
from lance_late_fetch.table.holds import hold_version
from lance_late_fetch.table.pins import pin_version
from tests.support.series import Series, clean, maintain_and_clean, rows

IN_THE_SOURCE = {
    "append": 9,
    "delete": 2,
    "delete fragment": 1,
    "update": 1,
    "publish again": 1,
    "many appends": 0.3,
}
IN_BOTH = {
    "compact": 2,
    "index": 0.7,
    "restore": 1.2,
    "hold": 1,
    "clean": 2,
    "maintain": 1.2,
    "recreate": 0.4,
    "overwrite": 0.4,
}
STEPS = {
    ("source", "increment"): 12,
    **{("source", step): weight for step, weight in (IN_THE_SOURCE | IN_BOTH).items()},
    **{("target", step): weight for step, weight in IN_BOTH.items()},
}
REASONS = {
    "source: history cleaned": "were cleaned away|was cleaned away, and|version \\d+ was cleaned",
    "source: rows updated, replaced or overwritten": "replaced rows|overwrote the table|changed rows in a way",
    "source: a restore brought rows back": "restored version",
    "source: recreated": "dropped and recreated",
    "target: history cleaned": "A cleanup of",
    "target: overwritten by someone else": "has rows, but no record",
}


def act(series, chance, store, step):
    head = store.open()
    if head is None and step != "append":
        return
    if step == "append":
        series.append(chance.randint(1, 3), chance.choice("ab"))
    elif step == "many appends":
        for _ in range(10):
            series.append(1)
    elif step == "delete":
        head.delete(f"id % 4 = {chance.randrange(4)}")
    elif step == "delete fragment" and (fragments := head.get_fragments()):
        head.delete(f"id IN {(-1, *chance.choice(fragments).to_table()['id'].to_pylist())}")
    elif step == "update":
        head.update({"ds": "'b'"}, f"id % 5 = {chance.randrange(5)}")
    elif step == "publish again":
        series.publish_day_in_the_source(head.to_table(filter="ds = 'b'")["id"].to_pylist(), "b")
    elif step == "compact":
        head.optimize.compact_files(target_rows_per_fragment=chance.choice([4, 1000]))
    elif step == "index":
        head.create_scalar_index("id", "BTREE")
    elif step == "restore":
        head.checkout_version(chance.choice(head.versions())["version"]).restore()
    elif step == "hold":
        hold_version(pin_version(store), store, timedelta(days=1))
    elif step == "clean":
        clean(store)
    elif step == "maintain":
        maintain_and_clean(store)
    elif step == "overwrite":
        # In the source, the old rows come again with new ones. In the target, someone else's rows take their place.
        ids = [*series.ids(store)[:2], *series.fresh(2)] if store == series.source else [-1]
        lance.write_dataset(rows(ids), store.uri, mode="overwrite")
    elif step == "recreate":
        series.drop(store)
        for _ in range(chance.randint(1, 6) if store == series.source else 0):
            series.append()


def play(seed, folder, length=30):
    """Returns the outcome of each increment. After each that runs, the target has every source row once."""
    chance, outcomes = random.Random(seed), Counter()
    series, played = Series(Path(folder), stable=seed % 2 == 1), []
    series.append()
    # Each history leaves some steps out and makes others common, so that rare sequences come up.
    weights = [
        weight * (1 if step in ("increment", "append") else chance.choice([0, 0, 1, 4]))
        for (_, step), weight in STEPS.items()
    ]
    for table, step in [*chance.choices(list(STEPS), weights, k=length), ("source", "increment")]:
        played.append(f"{table} {step}")
        if step != "increment":
            act(series, chance, getattr(series, table), step)
            continue
        before = series.ids()
        try:
            series.increment()
            outcomes["right"] += 1
        except JobError as error:
            reason = next((name for name, words in REASONS.items() if re.search(words, str(error))), None)
            if reason is None:
                raise
            assert series.ids() == before, (seed, played)
            outcomes[reason] += 1
            series.rebuild()
        published = series.ids()
        assert len(published) == len(set(published)), ("doubled", seed, played)
        assert set(series.ids(series.source)) <= set(published), ("lost", seed, played)
    return outcomes


@click.command()
@click.option("--histories", default=2000)
@click.option("--first-seed", default=0)
def main(histories, first_seed):
    os.environ["LANCE_LOG"] = "error"
    outcomes = Counter()
    for seed in range(first_seed, first_seed + histories):
        with tempfile.TemporaryDirectory() as folder:
            outcomes += play(seed, folder)
    click.echo(f"{histories} histories, {outcomes.total()} increments: no row doubled or lost.")
    for outcome, count in outcomes.most_common():
        click.echo(f"{count:>7}  {outcome if outcome == 'right' else f'refused; {outcome}'}")


if __name__ == "__main__":
    main()
