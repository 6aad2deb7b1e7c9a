"""A file of tasks: one input for each row, shaped to the workflow's input type."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tierline.base.payloads import fingerprint
from tierline.tables.json_rows import parse_json
from tierline.tables.numbers import without_dollars
from tierline.tables.rows import Row, check_cell, is_total, plain_name
from tierline.tables.source import open_table
from tierline.tables.table import Spelling, Table, TableOptions

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Entry:
    line: int
    input: Any = None
    options: Mapping[str, str] = field(default_factory=dict)
    """The key, tenant or feature that the row's own columns give."""
    problem: str | None = None


@dataclass
class BatchFile:
    path: Path
    schema: dict[str, Any]
    reading: TableOptions = field(default_factory=TableOptions)
    option_columns: Mapping[str, str] = field(default_factory=dict)
    """For `key`, `tenant` or `feature`, the column that holds it."""
    notes: list[str] = field(default_factory=list)
    """What reading guessed or left out, for the user to see."""

    def __post_init__(self) -> None:
        self._root = _resolve(self.schema, self.schema)
        self._kind = self._root.get("type", "object")
        self._required: list[str] = self._root.get("required", [])
        self._types = {
            name: _FieldType.of(part, self.schema)
            for name, part in self._root.get("properties", {}).items()
        }
        self._takes_any_field = self._root.get("additionalProperties", not self._types) is not False
        self._option_names = set(map(plain_name, self.option_columns.values()))

    def read(self) -> list[Entry]:
        """Raises InvalidRequest for what is wrong with the whole file."""
        expected, takes_list = [*self._types, *self.option_columns.values()], self._kind == "array"
        with open_table(
            self.path, expected, self.reading, "add one for each task", rows_are_arrays=takes_list
        ) as table:
            if not table.is_json and len(table.rows) > 1 and _is_sums(table.rows[-1]):
                table.skip_total()
            return self._entries(table)

    def _entries(self, table: Table) -> list[Entry]:
        self.notes += table.notes
        if table.is_json:
            # Keys are passed on as written, and a model ignores those that it does not know.
            if not self._takes_any_field and "additionalProperties" not in self._root:
                self._note_unused("keys", (key for key in table.columns if key not in self._types))
            return [self._entry(row, None) for row in table.rows]
        self._check_columns(table)
        self._note_unused("columns", (c for c in table.columns if not self._field_for(c)))
        sound = [row.value for row in table.rows if not row.problem]
        spellings = {
            column: table.spelling([row[column] for row in sound], self.reading)
            for column in table.columns
        }
        return [self._entry(row, spellings) for row in table.rows]

    def _check_columns(self, table: Table) -> None:
        fields = Counter(filter(None, map(self._field_for, table.columns)))
        fields |= Counter(plain_name(c) for c in table.columns if self._is_option(c))
        if repeated := [name for name, count in fields.items() if count > 1]:
            raise table.fault(f"column '{repeated[0]}' is there twice; rename one")
        for name in [*self._required, *self.option_columns.values()]:
            if plain_name(name) not in map(plain_name, table.columns):
                raise table.no_column(name, "add it to the header")
        if self._types and not any(map(self._field_for, table.columns)):
            wanted = ", ".join(self._types)
            raise table.fault(f"the workflow takes none of {table.listed}; name columns {wanted}")
        if self._kind != "object" and sum(not self._is_option(c) for c in table.columns) != 1:
            fix = f"keep one column of {table.listed}"
            raise table.fault(f"the workflow takes a single value; {fix}")

    def _note_unused(self, what: str, names: Iterable[str]) -> None:
        if unused := ", ".join(name for name in names if not self._is_option(name)):
            self.notes.append(f"Left out {what} that the workflow does not take: {unused:.200}.")

    def _is_option(self, column: str) -> bool:
        return plain_name(column) in self._option_names

    def _field_for(self, column: str) -> str | None:
        if column in self._types:
            return column
        alike = (name for name in self._types if plain_name(name) == plain_name(column))
        return next(alike, column if self._takes_any_field else None)

    def _entry(self, row: Row, spellings: dict[str, Spelling] | None) -> Entry:
        if row.problem:
            return Entry(row.line, problem=row.problem)
        try:
            options = {
                option: _option_in(row.value, column)
                for option, column in self.option_columns.items()
            }
            if spellings:
                return Entry(row.line, self._shape(row.value, spellings), options)
        except ValueError as error:
            return Entry(row.line, problem=str(error))
        if not options:
            return Entry(row.line, row.value)
        kept = {k: v for k, v in row.value.items() if self._field_for(k) or not self._is_option(k)}
        return Entry(row.line, kept, options)

    def _shape(self, cells: dict[str, str], spellings: dict[str, Spelling]) -> Any:
        if self._kind != "object":
            column = next(column for column in cells if not self._is_option(column))
            return _FieldType.of(self._root, self.schema).read(cells[column], spellings[column])
        shaped: dict[str, Any] = {}
        for column, cell in cells.items():
            name = self._field_for(column)
            if name is None:
                continue
            if name not in self._types:
                check_cell(cell)
                shaped[name] = cell
            elif cell.strip():
                try:
                    shaped[name] = self._types[name].read(cell, spellings[column])
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
            # Any other empty cell is left out, so that its field gets its default.
            elif name in self._required:
                if "null" not in self._types[name].kinds:
                    raise ValueError(f"'{column}' is empty; fill it in")
                shaped[name] = None
        return shaped


def with_content_keys(entries: list[Entry], workflow: str, options: dict[str, Any]) -> list[Entry]:
    """From the content and not the line, so that mending one row leaves the others' keys."""
    times_seen: Counter[str] = Counter()

    def keyed(entry: Entry) -> Entry:
        content = json.dumps([workflow, entry.input, {**options, **entry.options}], sort_keys=True)
        times_seen[digest := fingerprint(content)[:24]] += 1
        key = f"row-{digest}-{times_seen[digest]}"
        return replace(entry, options={**entry.options, "key": key})

    return [entry if entry.problem else keyed(entry) for entry in entries]


def _is_sums(row: Row) -> bool:
    """A task's own text may be the word, so the other cells must be figures."""
    cells = [cell for cell in (row.value or {}).values() if cell.strip()]
    return len(cells) > 1 and is_total(cells[0]) and not any(map(str.isalpha, "".join(cells[1:])))


def _option_in(fields: Any, column: str) -> str:
    names = [*fields] if isinstance(fields, dict) else []
    alike = [name for name in names if plain_name(name) == plain_name(column)]
    value = fields[column if column in alike else alike[0]] if alike else None
    if isinstance(value, bool | list | dict):
        raise ValueError(f"'{column}' is not text or a number; make it one")
    if value is None or not str(value).strip():
        raise ValueError(f"'{column}' is empty; fill it in")
    check_cell(value)
    return str(value).strip()


def _resolve(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    while "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    return schema


@dataclass(frozen=True)
class _FieldType:
    kinds: frozenset[str]
    """JSON Schema's types, with `date` and `choice` for the strings that are not free text."""
    choices: tuple[str, ...]

    @classmethod
    def of(cls, schema: dict[str, Any], root: dict[str, Any]) -> "_FieldType":
        schema = _resolve(schema, root)
        parts = [
            _resolve(part, root) for part in schema.get("anyOf", schema.get("oneOf", [schema]))
        ]
        choices = tuple(choice for part in parts for choice in _choices_of(part))
        return cls(frozenset(map(_kind_of, parts)), choices)

    def read(self, cell: str, spelling: Spelling) -> Any:
        """Raises ValueError where a value could be misread; the rest is for validation."""
        check_cell(cell)
        trimmed = cell.strip()
        kinds = self.kinds - {"null"}
        if choice := self._choice_for(trimmed):
            return choice
        if kinds & {"array", "object"} and (
            trimmed.startswith(("[", "{")) or kinds <= {"array", "object"}
        ):
            return _read_json(trimmed, '["a", "b"]' if "array" in kinds else '{"a": 1}')
        if kinds == {"date"}:
            return spelling.moment(cell).isoformat()
        if "boolean" in kinds and "string" not in kinds and trimmed.casefold() in _BOOLEANS:
            return _BOOLEANS[trimmed.casefold()]
        if kinds & {"integer", "number"}:
            number = spelling.number(without_dollars(cell))
            if _NUMBER.fullmatch(number):
                return self._typed_number(number)
            if kinds <= {"integer", "number"}:
                raise ValueError(f"'{trimmed:.60}' is not a number; write it as 1234.5")
            return trimmed
        return cell if "string" in kinds else trimmed

    def _choice_for(self, written: str) -> str | None:
        if written in self.choices:
            return written
        alike = [choice for choice in self.choices if _loosely(choice) == _loosely(written)]
        return alike[0] if len(alike) == 1 else None

    def _typed_number(self, number: str) -> int | float | str:
        if "integer" in self.kinds and re.fullmatch(r"-?[1-9][0-9]{0,99}|0", number):
            return int(number)
        # A Decimal also takes a string, which keeps every digit.
        if "number" in self.kinds and "string" not in self.kinds:
            if not math.isfinite(float(number)):
                raise ValueError(f"'{number:.60}' is too large; write a smaller number")
            return float(number)
        return number


def _choices_of(schema: dict[str, Any]) -> list[str]:
    return [c for c in schema.get("enum", [schema.get("const")]) if isinstance(c, str)]


def _kind_of(schema: dict[str, Any]) -> str:
    if schema.get("format") in ("date", "date-time"):
        return "date"
    return "choice" if _choices_of(schema) else str(schema.get("type", "string"))


def _loosely(choice: str) -> str:
    """`In progress` is `in_progress`, but `A-` is not `A`, nor `-1` `1`."""
    folded = unicodedata.normalize("NFKC", choice).casefold().removesuffix(".")
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])", "", folded)


def _read_json(written: str, example: str) -> Any:
    try:
        return parse_json(written)
    except json.JSONDecodeError:
        raise ValueError(f"'{written:.60}' is not JSON; write it as {example}") from None
