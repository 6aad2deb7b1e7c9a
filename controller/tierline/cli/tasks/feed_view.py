"""A task's feed, as `tierline show --follow` prints it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

import click

from tierline.base.terminal import harmless
from tierline.cli.tasks.view import print_event

# Deeper than an event's line, so that a model's text cannot pass for one.
_NEW_LINE = "\n" + " " * 27


def print_feed(events: Iterable[dict[str, Any]], *, to_stderr: bool) -> None:
    """A draft's text runs on in one paragraph, until anything else has to be printed."""
    running_on = None
    begun = set()
    try:
        for event in events:
            attempt_id = event.pop("attempt_id", None)
            is_text = event["type"] == "text"
            if running_on and not (is_text and attempt_id == running_on and not event["replace"]):
                click.echo(err=to_stderr)
                running_on = None
            if not is_text:
                print_event(event, to_stderr=to_stderr)
                continue
            heading = "" if running_on else _heading(event, has_begun=attempt_id in begun)
            text = event["text"].replace("\r", "").replace("\n", _NEW_LINE)
            click.echo(harmless(heading + text), nl=False, err=to_stderr)
            running_on = attempt_id
            begun.add(attempt_id)
    finally:
        if running_on:
            click.echo(err=to_stderr)


def _heading(event: dict[str, Any], *, has_begun: bool) -> str:
    note = (", from the start" if event["replace"] else ", continued") if has_begun else ""
    at = datetime.fromisoformat(event["at"]).astimezone()
    return f"{at:%H:%M:%S} {'text':<17} {event['step']}{note}: "
