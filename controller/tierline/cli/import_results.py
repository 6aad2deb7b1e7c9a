"""Says what became of an imported file's rows."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import click

from tierline.cli.display import print_json, say
from tierline.tables.rows import RowResult


def print_results(
    path: Path,
    results: list[RowResult],
    notes: list[str],
    words: Mapping[str, str],
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    """`words` says each status. Exits with 1 if a row has a problem."""
    problems = [f"{path}:{row.line}: {row.problem}" for row in results if row.problem]
    for line in [*notes, *problems]:
        say(" ".join(line.splitlines()), err=True)
    counts = Counter(row.status for row in results)
    if as_json:
        rows = [
            {"line": row.line, "status": row.status, "problem": row.problem} | row.values
            for row in results
        ]
        totals = {status: counts[status] for status in words}
        print_json(totals | {"dry_run": dry_run, "notes": notes, "rows": rows})
    else:
        first = next(iter(words))
        said = (f"{counts[s]} {word}" for s, word in words.items() if counts[s] or s == first)
        summary = ", ".join(said) + "."
        if dry_run:
            summary = f"A dry run, which changed nothing: {summary}"
        elif problems:
            summary += " Mend those rows and import the file again: the others are not repeated."
        click.echo(summary)
    if problems:
        raise SystemExit(1)
