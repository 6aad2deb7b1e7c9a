"""Logs and tracebacks on standard error, with no secret in them."""

import logging
import sys
import threading
from traceback import format_exception
from types import TracebackType

from tierline.base.secrets import hide


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return hide(super().format(record))


def log_to_stderr() -> None:
    """For the long-running processes."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    for package in ("tierline", "tierline_workers"):
        logging.getLogger(package).setLevel(logging.INFO)


def hide_secrets_in_crashes() -> None:
    sys.excepthook = _print_crash
    threading.excepthook = _print_threads_crash


def _print_crash(
    kind: type[BaseException], error: BaseException | None, traceback: TracebackType | None
) -> None:
    sys.stderr.write(hide("".join(format_exception(kind, error, traceback))))


def _print_threads_crash(crash: threading.ExceptHookArgs) -> None:
    if crash.exc_type is not SystemExit:
        sys.stderr.write(f"Exception in thread {crash.thread and crash.thread.name}:\n")
        _print_crash(crash.exc_type, crash.exc_value, crash.exc_traceback)
