"""Where an export goes. A file is replaced whole, or not at all."""

import codecs
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from tierline.base.errors import InvalidRequest
from tierline.reports.csv_text import write_csv

STDOUT = Path("-")


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Raises InvalidRequest."""
    try:
        if path == STDOUT:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        elif path.exists() and not path.is_file():
            # A pipe or a device must not be renamed over.
            with path.open("wb") as file:
                yield file
        else:
            with _replacing(Path(os.path.realpath(path))) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidRequest(
            f"cannot write {path}: {error.strerror}; mend that, or give another -o"
        ) from None


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".tierline-{secrets.token_hex(4)}.part")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_csv(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[Any, Any]], *, for_excel: bool
) -> None:
    # Excel needs a mark to see UTF-8; a program at the end of a pipe may trip on it.
    encoding = "utf-8-sig" if for_excel and path != STDOUT else "utf-8"
    with opened(path) as file:
        write_csv(cast(TextIO, codecs.getwriter(encoding)(file)), columns, rows)
