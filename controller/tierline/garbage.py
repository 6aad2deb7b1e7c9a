"""When Python looks for garbage in cycles."""

import gc
import threading
import time

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_FULL_COLLECTION_EVERY_S = 5


def collect_seldom() -> None:
    """At the default, a quarter of a start goes on searching the new modules."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def collect_by_the_clock() -> None:
    """For a server that has started, or the tracebacks of each outage would stay for days."""

    def collect() -> None:
        while True:
            time.sleep(_FULL_COLLECTION_EVERY_S)
            gc.collect()

    # What it has by now lasts, and is nine tenths of all that a collection would go through.
    gc.freeze()
    threading.Thread(target=collect, name="garbage", daemon=True).start()
