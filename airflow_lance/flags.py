"""How the command line spells the engine's options."""

import re
from collections.abc import Iterable

from lance_late_fetch.verbs import Kind, Option

#: Any other option is spelled with dashes. A list of names is given by repeating its flag.
_IRREGULAR = {
    "abandoned_after": "--abandoned-after-hours",
    "compaction_options": "--compaction-option",
    "functions": "--function",
    "indexes": "--index",
    "keep_versions_for": "--keep-days",
    "parameters": "--param",
    "read_columns": "--read-column",
    "sources": "--source",
    "target_uri": "--target",
    "transform_arguments": "--transform-argument",
    "trust_indexes": "--trust-index",
}
#: What else the engine's messages name, as a DAG or the library has it.
_OTHER_WORDS = {
    r"Exactly\(None\)": "Exactly(None) is COLUMN:null=",
    r"Exactly\((?!None)": "Exactly(TEXT) is COLUMN:exactly=TEXT",
    r"Files\(uri, format\)": "Files is --files NAME=FORMAT:URI",
    r"LanceSnapshotOperator": "a table is --source NAME=URI",
    r"text_columns": "text_columns is --text-column",
    r"max_bad_lines": "max_bad_lines is --max-bad-lines",
    r"new_table": "its schema is --new-table-column",
    r"bucket_by": "bucket_by is --bucket-by, with --buckets",
    r"staging_uri": "staging_uri is --staging, or the command bundle",
    r"one of sql and job": "give exactly one of --sql, --sql-file and --job",
    r"max_failed_rows": "max_failed_rows is --max-failed-rows",
    r"run_key": "run_key is --run-key",
    r"needs a catalog": "the catalog options are --catalog and --catalog-option",
}
_HAVE_NO_SINGLE_FLAG = (Kind.CHECKS, Kind.CALLS, Kind.NEW_TABLE, Kind.TABLE, Kind.PIN)


def flag_of(option: Option) -> str:
    return _IRREGULAR.get(option.name, f"--{option.name.replace('_', '-')}")


def with_flags(message: str, options: Iterable[Option]) -> str:
    """Adds how to give the options that a message of the engine names."""
    hints = [hint for words, hint in _OTHER_WORDS.items() if re.search(words, message)]
    for option in options:
        # A name without an underscore is an ordinary word too.
        if "_" in option.name:
            as_named = rf"\b{option.name}\b"
        else:
            as_named = rf"\b{option.name}="
        if option.kind not in _HAVE_NO_SINGLE_FLAG and re.search(as_named, message):
            hints.append(f"{option.name} is {flag_of(option)}")
    if hints:
        return f"{message} On the command line, {'; '.join(hints)}."
    return message
