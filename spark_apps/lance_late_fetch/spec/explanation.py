"""What a query will do and give, for people to read."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from lance_late_fetch.spec.values import counted

WITHOUT_ORDER = (
    "Leave out the last ORDER BY. For a top-k, write `WHERE id IN (SELECT id FROM t ORDER BY score DESC LIMIT 100)`, "
    "or from Spark 4.2 `QUALIFY row_number() OVER (ORDER BY score DESC) <= 100`."
)
ORDERED_RESULT = f"The result is ordered, and keep_unchanged leaves rows where they are. {WITHOUT_ORDER}"


@dataclass(frozen=True)
class ScanSummary:
    source: str
    columns: list[str]
    filters: list[str]
    limit: int | None


@dataclass(frozen=True)
class Explanation:
    late_columns: list[str]
    #: Heavy columns that the query uses but does not fetch late, with the reason.
    not_late: dict[str, str]
    #: Those of them whose values cross a shuffle.
    shuffled_columns: list[str]
    scans: list[ScanSummary]
    joins: list[str]
    warnings: list[str]
    #: The late columns that are copied as they are stored, and the reason for each that is not.
    spliced_columns: list[str] = field(default_factory=list)
    not_spliced: dict[str, str] = field(default_factory=dict)
    #: What a run would cost again each time.
    notes: list[str] = field(default_factory=list)
    #: For each source with buckets, whether they are used.
    buckets: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{**data, "scans": [ScanSummary(**scan) for scan in data["scans"]]})

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def without_values(self) -> Self:
        """Returns it without any text that could quote the query."""
        hidden = "is shuffled, because the query needs its bytes there."
        return replace(
            self,
            not_late=self.not_late | dict.fromkeys(self.shuffled_columns, hidden),
            scans=[replace(scan, filters=["a filter"] * bool(scan.filters)) for scan in self.scans],
        )

    def splice_lines(self) -> list[str]:
        return [
            *(
                f"Spliced: {column} is copied as it is stored, where its pages allow."
                for column in self.spliced_columns
            ),
            *(
                f"Not spliced: {column} is decoded, because {reason}."
                for column, reason in self.not_spliced.items()
            ),
        ]

    def lines(self) -> list[str]:
        lines = [
            f"Late: {column} stays out of the shuffle and is fetched last." for column in self.late_columns
        ]
        lines += [f"Not late: {column} {reason}" for column, reason in self.not_late.items()]
        lines = lines or ["The query uses no heavy column, so there is nothing to fetch late."]
        lines += self.splice_lines()
        for scan in self.scans:
            pushed = "No filter reaches Lance"
            if scan.filters:
                pushed = f"Lance applies {' AND '.join(scan.filters)}"
            limit = ""
            if scan.limit is not None:
                limit = f" and stops at {counted(scan.limit, 'row')}"
            lines.append(
                f"Scan of {scan.source} reads {', '.join(scan.columns) or 'no column'}. {pushed}{limit}."
            )
        lines += self.buckets
        if self.joins:
            lines.append(f"Joins, before Spark adapts them to the data: {', '.join(self.joins)}.")
        return lines + self.notes + [f"Warning: {warning}" for warning in self.warnings]


@dataclass(frozen=True)
class Preview:
    """A query's first rows, with long values cut short."""

    #: Name → Arrow type.
    columns: dict[str, str]
    rows: list[list[Any]]
    fetched_bytes: int

    def __str__(self) -> str:
        lines = [[*self.columns], [*self.columns.values()], *self.rows]
        cells = [["NULL" if value is None else _printable(str(value)) for value in line] for line in lines]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _printable(text: str) -> str:
    """Escapes line breaks, and what a terminal would take for a command."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
