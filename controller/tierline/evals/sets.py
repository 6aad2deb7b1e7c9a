"""Reads a set's file into cases, and freezes it by a digest of what they hold."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tierline.base.errors import InvalidRequest, suggest
from tierline.base.payloads import fingerprint
from tierline.base.validation import describe
from tierline.config.evals import EvalSet, ToolResults
from tierline.project.project import Project
from tierline.reports.figures import at_most
from tierline.tables.batch import BatchFile, Entry
from tierline.tables.json_rows import json_or_text
from tierline.tables.rows import BadFile, Row, check_cell, plain_name
from tierline.tables.source import open_table
from tierline.tables.table import Table, TableOptions
from tierline_policies.routing.answers import comparable

_TOOLS: TypeAdapter[ToolResults] = TypeAdapter(ToolResults)
_BAD_ROWS_NAMED = 10
_LOOKS_NUMERIC = re.compile(r"\s*[-+]?\d[\d.,'\s]*")


@dataclass(frozen=True)
class LabelledCase:
    name: str
    key: str
    input: Any
    case: dict[str, Any]
    """The fields of the `Case` that its task gets."""


@dataclass(frozen=True)
class FrozenSet:
    name: str
    settings: EvalSet
    cases: list[LabelledCase]
    notes: list[str]

    @property
    def digest(self) -> str:
        """The same after rows are moved or renamed, or the file is saved in another form."""
        return fingerprint([self.settings.workflow, sorted(case.key for case in self.cases)])[:12]


def read_set(project: Project, name: str, settings: EvalSet) -> FrozenSet:
    """One bad row refuses the set, which would otherwise shrink. Raises TierlineError."""
    if settings.workflow not in (known := project.catalog.versions()):
        message = f"unknown workflow '{settings.workflow}'; {suggest(settings.workflow, known)}"
        raise project.file.error(["evals", name, "workflow"], message)
    workflow = project.catalog.newest(settings.workflow)
    reading = TableOptions(settings.encoding, settings.decimal, settings.dates, settings.sheet)
    file = _SetFile(project.file.path.parent / settings.file, workflow.input_schema, reading)
    labels = [settings.output or "expected", *settings.steps.values()]
    is_optional = not settings.output and bool(settings.steps or settings.must_resolve)
    cases, problems = [], []
    seen: Counter[str] = Counter()
    for entry, cells in file.read_with(labels, labels[1:] if is_optional else labels):
        try:
            if entry.problem:
                raise ValueError(entry.problem)
            workflow.parse_input(entry.input)
            case = _case(settings, cells)
        except (ValueError, InvalidRequest) as error:
            problems.append(f"{file.path}:{entry.line}: {error}")
            continue
        content = _content_digest(entry.input, case)
        seen[content] += 1
        label = " ".join(str(cells["id"]).split())[:100] if "id" in cells else f"line {entry.line}"
        cases.append(LabelledCase(label, f"{content}.{seen[content]}", entry.input, case))
    if problems:
        raise InvalidRequest("\n".join(at_most(_BAD_ROWS_NAMED, problems, "and {} more rows")))
    return FrozenSet(name, settings, cases, file.notes)


def _case(settings: EvalSet, cells: dict[str, Any]) -> dict[str, Any]:
    output = plain_name(settings.output or "expected")
    columns = {step: plain_name(column) for step, column in settings.steps.items()}
    steps = {step: cells[column] for step, column in columns.items() if column in cells}
    # A step may have taken the default column for its own.
    has_output = output in cells and (settings.output or output not in columns.values())
    if not (has_output or steps or settings.must_resolve):
        raise ValueError("it has no expected answer; fill one in")
    tools, signals = (_json_in(cells.get(column, {})) for column in ("tools", "signals"))
    if not isinstance(signals, dict):
        raise ValueError("""`signals` is not an object; write it as {"approve": true}""")
    if not isinstance(tools, dict | list):
        raise ValueError("""`tools` is not an object; write it as {"order_status": "shipped"}""")
    try:
        results = _TOOLS.validate_python(tools) + settings.tools
    except ValidationError as error:
        raise ValueError(f"tools: {describe(error, ToolResults)}") from None
    return {
        "output": [cells[output]] if has_output else [],
        "steps": steps,
        "must_resolve": settings.must_resolve,
        "compare": settings.compare,
        "tools": [result.model_dump(by_alias=True) for result in results],
        "signals": settings.signals | signals,
    }


def _json_in(cell: Any) -> Any:
    return json_or_text(cell.strip()) if isinstance(cell, str) else cell


def _content_digest(task_input: Any, case: dict[str, Any]) -> str:
    expected = {
        "output": [comparable(answer) for answer in case["output"]],
        "steps": {step: comparable(answer) for step, answer in case["steps"].items()},
    }
    return fingerprint([task_input, case | expected])[:16]


class _SetFile(BatchFile):
    """A batch file with more columns, which the workflow must not see."""

    def read_with(
        self, labels: Collection[str], required: Collection[str]
    ) -> list[tuple[Entry, dict[str, Any]]]:
        """Each row's input, and its other cells that are filled, by plain name."""
        fields = set(map(plain_name, self._types))
        if taken := [label for label in labels if plain_name(label) in fields]:
            raise InvalidRequest(
                f"{self.path}: the workflow takes '{taken[0]}', so it would see the answer; "
                "put the answers in another column, and name it in `output` or `steps`"
            )
        own = {*map(plain_name, labels), "tools", "signals"} - fields
        # As with a batch's key column, the id stays in the input if the workflow takes it.
        is_open = self._kind == "object" and self._takes_any_field
        hidden = own if is_open or "id" in fields else own | {"id"}
        expected = [*self._types, *own, "id"]
        with open_table(self.path, expected, self.reading, "add one for each case") as table:
            rows = [_checked(row, own | {"id"}) for row in table.rows]
            inputs = [r if r.problem else replace(r, value=_less(r, hidden)) for r in rows]
            if table.is_json:
                inputs = list(map(self._unwrapped, inputs))
            else:
                _require_columns(table, required, own)
            columns = [name for name in table.columns if plain_name(name) not in hidden]
            entries = self._entries(replace(table, columns=columns, rows=inputs))
            cells = [{} if row.problem else _filled(row, own | {"id"}) for row in rows]
            for label in () if table.is_json else set(map(plain_name, labels)):
                self._respell_numbers(table, label, cells)
        return list(zip(entries, cells, strict=True))

    def _respell_numbers(self, table: Table, label: str, cells: list[dict[str, Any]]) -> None:
        """A column of numbers that a spreadsheet wrote as 1.200,5 would match no answer."""
        column = [own[label] for own in cells if label in own]
        if not all(map(_LOOKS_NUMERIC.fullmatch, column)):
            return
        spelling = table.spelling(column, self.reading)
        for row, own in zip(table.rows, cells, strict=True):
            if label in own:
                try:
                    own[label] = spelling.number(own[label])
                except ValueError as error:
                    raise BadFile(row.line, f"{label}: {error}") from None

    def _unwrapped(self, row: Row) -> Row:
        if row.problem or self._kind == "object":
            return row
        if "input" not in row.value:
            return Row(row.line, problem="the workflow takes a single value; give it as `input`")
        return replace(row, value=row.value["input"])


def _require_columns(table: Table, required: Collection[str], own: set[str]) -> None:
    present = {name for name in sorted(own) if table.header_for(name)}
    for name in required:
        if plain_name(name) not in present:
            fix = "name the column of answers in the set's `output` or `steps`"
            raise table.no_column(name, fix)


def _checked(row: Row, names: set[str]) -> Row:
    if row.problem:
        return row
    if not isinstance(row.value, dict):
        return Row(row.line, problem="it is not an object; give the input and `expected` in one")
    try:
        for cell in _filled(row, names).values():
            check_cell(cell)
    except ValueError as error:
        return Row(row.line, problem=str(error))
    return row


def _less(row: Row, names: set[str]) -> dict[str, Any]:
    return {name: cell for name, cell in row.value.items() if plain_name(name) not in names}


def _filled(row: Row, names: set[str]) -> dict[str, Any]:
    return {
        plain_name(name): cell
        for name, cell in row.value.items()
        if plain_name(name) in names and (not isinstance(cell, str) or cell.strip())
    }
