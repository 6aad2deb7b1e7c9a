"""A task's feed, as `tierline show --follow` prints it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

import click

from tierline.base.terminal import harmless
from tierline.cli.display import say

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
                say(_line(event, _details(event)), err=to_stderr)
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
    return _line(event, f"{event['step']}{note}: ")


def _details(event: dict[str, Any]) -> str:
    return "  ".join(
        f"{key}={', '.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in event.items()
        if key not in ("id", "type", "at")
    )


def _line(event: dict[str, Any], text: str) -> str:
    return f"{datetime.fromisoformat(event['at']).astimezone():%H:%M:%S} {event['type']:<17} {text}"
