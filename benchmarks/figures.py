"""Prints the figures of trials as a Markdown table."""

import statistics

_HEADER = "| Job | Way | Job, s | With start, s | Shuffled, MB | Spilled, MB | Memory, MB | Worker, MB |"

Figures = dict[str, float]


def header(on_s3: bool = False) -> str:
    names = _HEADER + (" Requests | Read, MB |" if on_s3 else "")
    return f"{names}\n{'|---' * (names.count('|') - 1)}|"


def row(job: str, way: str, trials: list[Figures]) -> str:
    def median(key: str) -> float:
        return statistics.median(trial[key] for trial in trials)

    def spread(key: str) -> str:
        return f"{median(key):.1f} ({min(t[key] for t in trials):.1f} to {max(t[key] for t in trials):.1f})"

    cells = [job, way, spread("job"), spread("whole"), f"{median('shuffled') / 1e6:,.1f}"]
    cells += [f"{median(key) / 1e6:,.0f}" for key in ("spilled", "memory", "worker")]
    if "requests" in trials[0]:
        cells += [f"{median('requests'):,.0f}", f"{median('read') / 1e6:,.0f}"]
    return f"| {' | '.join(cells)} |"
