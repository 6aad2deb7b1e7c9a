"""`tierline submit --wait`. A task that waits for a person may take days, so that is said."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from tierline.base.json_output import FINAL_STATES
from tierline.client import TaskHandle

_MOST_NAMED_WAITS = 5


def as_they_end(
    handles: Sequence[TaskHandle], say: Callable[[str, str], None]
) -> Iterator[dict[str, Any]]:
    """In order, but those that wait come last, so that they hide no other's end.

    `say` gets the id of a task that waits, and what to tell of it.
    """
    waiting = []
    for handle in handles:
        task = handle.wait_for_state((*FINAL_STATES, "waiting"))
        if task["state"] != "waiting":
            yield task
            continue
        waiting.append(handle)
        if len(waiting) <= _MOST_NAMED_WAITS:
            say(handle.id, f"waits for {task['waiting_for']}; see `tierline show {handle.id}`")
    for handle in waiting:
        yield handle.wait(steps=False)


@contextmanager
def noting_ctrl_c() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nStopped waiting. What was submitted goes on; see `tierline list`.", err=True)
        raise
