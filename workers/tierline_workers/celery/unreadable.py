"""Takes what is none of a worker's tasks off its queues, before Celery sees it.

Celery would drop some such messages with only a line in the log, and stop at others.
"""

from collections.abc import Callable
from typing import Any

from celery import Celery
from celery.worker.request import Request
from celery.worker.strategy import hybrid_to_proto2  # type: ignore[attr-defined]
from kombu.transport import redis
from kombu.utils.json import loads

# Of tasks and queues. A workflow's tools may have queues of their own in this process.
_OURS = "tierline."


def set_aside_unreadable(app: Celery, keep: Callable[[Any, str], None]) -> None:
    """`keep` gets what the message says, if that can be read, and why it is no task."""

    class Channel(redis.Channel):
        def _create_client(self, asynchronous: bool = False) -> Any:
            client = super()._create_client(asynchronous)  # type: ignore[misc]
            client.set_response_callback("BRPOP", self._screen)
            return client

        def _screen(self, popped: list[bytes] | None, **options: Any) -> list[bytes] | None:
            is_ours = popped and popped[0].startswith(_OURS.encode())
            if popped and is_ours and (refusal := _refusal(app, self, popped[1])):
                keep(*refusal)
                return None
            return popped

    redis.Transport.Channel = Channel


def _refusal(app: Celery, channel: Any, item: bytes) -> tuple[Any, str] | None:
    """It reads the message as Celery is about to, in either of its protocols or a mix of them."""
    content = None
    try:
        content = loads(item.decode())
        message = channel.Message(content, channel=channel, accept={"application/json"})
        if not {"exchange", "routing_key"} <= message.delivery_info.keys():
            raise KeyError("delivery_info")
        body, headers = message.decode(), message.headers
        if isinstance(body, dict):
            body, headers, *_ = hybrid_to_proto2(message, body)
        args, kwargs, _ = body
        content, name = kwargs or args, headers["task"]
        if not (name in app.tasks and name.startswith(_OURS)):
            return content, (
                f"there is no Celery task {name!a:.80}; "
                "send `tierline.submit`, with the workflow's name in `workflow`"
            )
        _, _ = Request(message, app=app, body=body, headers=headers, decoded=True).time_limits
        return None
    except Exception as error:
        # Only a submission says whose it is, and so can be erased.
        is_submission = isinstance(content, dict) and "workflow" in content
        return content if is_submission else None, (
            f"it cannot be read as a Celery task ({type(error).__name__}); "
            "send it with Celery's `send_task`, as JSON"
        )
