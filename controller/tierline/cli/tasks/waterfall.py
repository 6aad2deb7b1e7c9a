"""A task's waterfall, drawn in characters."""

from typing import Any

from tierline.base.terminal import print_table, table_width
from tierline.cli.display import can_draw, say
from tierline.reports.figures import duration
from tierline.reports.waterfall import PARTS, waterfall_of

_MOST_CELLS, _FEWEST_CELLS = 40, 20
# A length, and the gaps between columns.
_MARGIN_CELLS = 14
_GLYPHS = dict(zip(PARTS, "\u00b7\u2591\u2588\u2593", strict=True))
_ASCII_GLYPHS = dict(zip(PARTS, ".~#=", strict=True))


def print_waterfall(task: dict[str, Any]) -> None:
    glyphs = _GLYPHS if can_draw() else _ASCII_GLYPHS
    whole = waterfall_of(task)
    bars = whole.bars
    label_cells = max((len(bar.label) for bar in bars), default=0)
    note_cells = max((len(bar.note) for bar in bars), default=0)
    spare_cells = table_width() - label_cells - note_cells - _MARGIN_CELLS
    cells = min(max(spare_cells, _FEWEST_CELLS), _MOST_CELLS)
    cell_ms = whole.width_ms / cells
    rows = []
    for bar in bars:
        edge_ms = bar.start_ms
        drawn = " " * min(round(edge_ms / cell_ms), cells - 1)
        indent = len(drawn)
        for part, part_ms in bar.parts.items():
            edge_ms += part_ms
            drawn += glyphs[part] * (min(round(edge_ms / cell_ms), cells) - len(drawn))
        if len(drawn) == indent:
            drawn += glyphs[max(bar.parts, key=bar.parts.__getitem__)] if bar.parts else "|"
        rows.append((bar.label, drawn, duration(bar.length_ms), bar.note))
    key = [f"{glyph} {part}" for part, glyph in glyphs.items()]
    key += ["| a wait, not to scale"] * whole.has_cuts
    print_table(["call", "when", ">time", ""], rows, unbroken="when")
    say("  ".join([*key, "(without the runner's own work)"]))
