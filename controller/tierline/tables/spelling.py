"""How one column writes its numbers and dates: as the flags say, or as its own cells prove."""

from dataclasses import dataclass
from datetime import date
from functools import cached_property

from tierline.tables.dates import DateOrder, proven_order, read_moment, read_month
from tierline.tables.numbers import DecimalMark, needed_marks, plain_number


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
