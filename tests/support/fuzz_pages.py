"""Damages copies of data files, and splices from them: `python -m tests.support.fuzz_pages --rounds 5000`.

The result must be a failure, or the rows that Lance itself reads from the damaged file.
"""

import faulthandler
import multiprocessing
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import click
import lance
import pyarrow as pa

from lance_late_fetch.arrow.cast import one_array, same_values
from lance_late_fetch.reading.page_index import DataFiles, read_pages
from lance_late_fetch.table.store import Store
from tests.support.splicing import addresses_in, copied_share, copy, text, vectors

_SECONDS_FOR_A_ROUND = 60


def originals(folder):
    chance = random.Random(0)
    columns = {
        "zstd": pa.array([None if n % 7 == 0 else text(chance, 40_000) for n in range(40)]),
        "fsst": pa.array([None if n % 7 == 0 else text(chance, 3000) for n in range(300)]),
        "raw": pa.array([chance.randbytes(2000) for _ in range(200)]),
        "vectors": pa.array([None, *vectors(chance, 700)], pa.list_(pa.float32(), 128)),
    }
    return [Path(lance.write_dataset(pa.table({"v": v}), folder / name).uri) for name, v in columns.items()]


def damage(table, chance):
    """Changes a few bytes of the metadata, of the rows' bounds, or of the start of a row."""
    dataset, (path,) = lance.dataset(table), table.glob("data/*")
    described = dataset.get_fragments()[0].metadata.files[0]
    ((page,),) = read_pages(DataFiles(dataset, Store.at(str(table))).locate(described), [0]).values()
    data, tail = bytearray(path.read_bytes()), page.offsets[-1] + page.sizes[-1]
    places = [range(tail, len(data)), range(len(data) - 130, len(data)), range(tail, tail + 200), range(16)]
    places += [range(page.offsets[-1], tail), range(page.sizes[0])]
    for at in chance.choices(chance.choice(places), k=chance.choice([1, 1, 2, 6])):
        at = min(at, len(data) - 1)
        data[at] = chance.choice([0, 255, data[at] ^ 1 << chance.randrange(8), chance.randrange(256)])
    path.write_bytes(data)


def read(dataset, rows):
    try:
        return one_array(dataset.take(rows, ["v"])["v"])
    except BaseException:  # noqa: BLE001  Lance's panics are no Exception.
        return None


def one_round(original, seed):
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(shutil.copytree(original, Path(folder, "source")))
        rows = addresses_in(lance.dataset(table))[chance.randrange(2) :][: -chance.randrange(1, 9)]
        damage(table, chance)
        try:
            result, staged = copy(lance.dataset(table), rows, Path(folder, "target"))
        except BaseException:  # noqa: BLE001
            return "failed"
        expected, found = read(lance.dataset(table), rows.tolist()), read(result, list(range(len(rows))))
        if expected is None and found is None:
            return "copied a value that Lance can read in neither table"
        if expected is None or found is None or not same_values(expected, found):
            return "WRONG" if expected is not None else "copied rows from a file that Lance cannot read"
        return "spliced" if copied_share(staged) else "decoded"


def _rounds(tables, seeds, answers):
    for seed in seeds:
        faulthandler.dump_traceback_later(_SECONDS_FOR_A_ROUND, exit=True)
        answers.put((seed, one_round(tables[seed % len(tables)], seed)))


def fuzz(folder, rounds):
    """Returns each round's outcome. Lance aborts its process on some damage, so the rounds run in another one."""
    context, tables, outcomes = multiprocessing.get_context("spawn"), originals(folder), {}
    while len(outcomes) < rounds:
        answers = context.SimpleQueue()
        (
            process := context.Process(target=_rounds, args=(tables, range(len(outcomes), rounds), answers))
        ).start()
        while process.is_alive() or not answers.empty():
            outcomes.update([answers.get()]) if not answers.empty() else process.join(0.05)
        if process.exitcode:
            outcomes[len(outcomes)] = "HUNG" if process.exitcode == 1 else "Lance aborted"
    return outcomes


@click.command()
@click.option("--rounds", default=5000)
def main(rounds):
    with tempfile.TemporaryDirectory() as folder:
        outcomes = fuzz(Path(folder), rounds)
    click.echo(Counter(outcomes.values()))
    click.echo(
        {seed: outcome for seed, outcome in outcomes.items() if outcome.isupper() or "from a file" in outcome}
    )


if __name__ == "__main__":
    main()
