"""Ends a process that is stuck where Python cannot notice, for its supervisor to start again.

faulthandler's thread needs no GIL, which a regular expression or a C extension may hold for ever.
It logs where each thread stood.
"""

import faulthandler
from collections.abc import Iterator
from contextlib import contextmanager

_STDERR = 2
# Less could be a busy machine.
_LEAST_PATIENCE_S = 10


def exit_unless_called_again(within_s: float) -> None:
    faulthandler.dump_traceback_later(max(within_s, _LEAST_PATIENCE_S), exit=True, file=_STDERR)


@contextmanager
def exit_unless_done(within_s: float) -> Iterator[None]:
    exit_unless_called_again(within_s)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
