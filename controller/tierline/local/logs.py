"""The log files of child processes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tierline.base.state_dir import open_private

Say = Callable[[str], None]
"""Shows the user a line."""

_ROTATE_BYTES = 20 * 1024 * 1024
_TAIL_BYTES = 16 * 1024
_LINE_CHARS = 400


@dataclass
class Log:
    """A log file. Reading it gives only what the latest run wrote."""

    path: Path
    offset_bytes: int = 0

    def open_for_run(self) -> BinaryIO:
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        if self.path.exists() and self.path.stat().st_size > _ROTATE_BYTES:
            self.path.replace(self.path.with_name(f"{self.path.name}.1"))
        file = open(self.path, "ab", opener=open_private)  # noqa: SIM115
        self.offset_bytes = file.tell()
        return file

    def tail(self) -> list[str]:
        try:
            with self.path.open("rb") as file:
                file.seek(max(self.offset_bytes, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text = file.read().decode(errors="replace")
        except FileNotFoundError:
            return []
        return [" ".join(line.split()) for line in text.splitlines() if line.strip()]

    def last_line(self, *preferred: str) -> str:
        """The last line that holds one of the preferred words, or else the last of all."""
        lines = self.tail()
        lines = [line for line in lines if any(word in line for word in preferred)] or lines
        return lines[-1][:_LINE_CHARS] if lines else "it wrote nothing"
