"""Background work that comes round again."""

import logging
import threading
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)


def repeat(
    action: Callable[..., object], every_s: float, until: threading.Event, *arguments: Any
) -> None:
    """Runs `action` now and then on a thread of its own, which no failure ends."""

    def loop() -> None:
        last_problem = None
        while not until.is_set():
            try:
                action(*arguments)
                last_problem = None
            except Exception as error:
                if str(error) != last_problem:
                    log.warning("%s failed: %s", action.__name__, error)
                last_problem = str(error)
            until.wait(every_s)

    threading.Thread(target=loop, name=action.__name__, daemon=True).start()
