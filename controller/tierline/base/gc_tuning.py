"""When Python's cycle collector runs."""

import gc
import threading
import time

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_LEAST_REST_S = 0.5
# So that a workflow with a large heap loses a two-hundredth of its time at most.
_REST_PER_SECOND_OF_COLLECTING = 200


def collect_seldom() -> None:
    """At the default, a quarter of a start goes on searching the new modules."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def collect_by_the_clock() -> None:
    """For a server that has started, or the tracebacks of each outage would stay for days."""

    def collect() -> None:
        while True:
            started_s = time.thread_time()
            gc.collect()
            took_s = time.thread_time() - started_s
            time.sleep(max(took_s * _REST_PER_SECOND_OF_COLLECTING, _LEAST_REST_S))

    # What it has by now lasts, and is nine tenths of all that a collection would go through.
    gc.freeze()
    threading.Thread(target=collect, name="gc", daemon=True).start()
