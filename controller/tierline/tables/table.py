"""A file's rows with their column names, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property

from tierline.tables.dates import DateOrder, proven_order, read_moment, read_month
from tierline.tables.numbers import DecimalMark, needed_marks, plain_number
from tierline.tables.rows import BadFile, Row, plain_name


@dataclass(frozen=True)
class Spelling:
    """Each method raises ValueError for a cell that stays in doubt."""

    cells: list[str]
    delimiter: str
    decimal_mark: DecimalMark | None
    date_order: DateOrder | None

    def number(self, cell: str) -> str:
        """With a point and no grouping; other text is unchanged."""
        if self.decimal_mark or not self._marks:
            return plain_number(cell, self.decimal_mark, self.delimiter)
        # In a column that mixes both marks, not even the separator says anything.
        return plain_number(cell, min(self._marks) if len(self._marks) == 1 else None, "")

    def moment(self, cell: str) -> date:
        return read_moment(cell.strip(), self._order)

    def month(self, cell: str) -> date:
        return read_month(cell.strip(), self._order)

    @cached_property
    def _marks(self) -> set[DecimalMark]:
        return needed_marks(self.cells)

    @cached_property
    def _order(self) -> DateOrder | None:
        return self.date_order or proven_order(self.cells)


@dataclass(frozen=True)
class TableOptions:
    encoding: str | None = None
    decimal_mark: DecimalMark | None = None
    date_order: DateOrder | None = None
    sheet: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    """By column name, the header that holds it; an empty one leaves the column out."""


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    """Each value is a dict of the row's cells by column or, in JSON, whatever was written."""
    columns: list[str]
    header_line: int = 1
    delimiter: str = ","
    notes: list[str] = field(default_factory=list)
    """What reading guessed or left out, for the user to see."""
    known_columns: int = 0
    is_json: bool = False

    def header_for(self, name: str) -> str | None:
        """As the file spells it. Raises BadFile for one that is there twice."""
        found = [column for column in self.columns if plain_name(column) == plain_name(name)]
        # In JSON, those may be the keys of different rows.
        if len(found) > 1 and not self.is_json:
            raise self.fault(f"column '{found[0]}' is there twice; rename one")
        return found[-1] if found else None

    def no_column(self, sought: str, fix: str) -> BadFile:
        return self.fault(f"there is no column '{sought}' among {self.listed}; {fix}")

    def fault(self, problem: str) -> BadFile:
        return BadFile(self.header_line, problem)

    @property
    def listed(self) -> str:
        return f"{', '.join(self.columns):.200}"

    def spelling(self, cells: list[str], options: TableOptions) -> Spelling:
        return Spelling(cells, self.delimiter, options.decimal_mark, options.date_order)

    def skip_total(self) -> None:
        self.notes.append(f"Skipped line {self.rows.pop().line}, which is a total.")
