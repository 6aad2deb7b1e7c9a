"""Takes what is none of a worker's tasks off its queues, before Celery sees it.

Celery would drop some such messages with only a line in the log, and stop at others.
"""

from collections.abc import Callable
from typing import Any

from celery import Celery
from kombu.transport import redis
from kombu.utils.json import loads

_HOW_TO_SEND = "send it with Celery's `send_task`, as JSON"


def set_aside_unreadable(app: Celery, keep: Callable[[Any, str], None]) -> None:
    """`keep` gets what the message says, if that can be read, and why it is no task."""

    class Channel(redis.Channel):
        def _create_client(self, asynchronous: bool = False) -> Any:
            client = super()._create_client(asynchronous)  # type: ignore[misc]
            client.set_response_callback("BRPOP", self._screen)
            return client

        def _screen(self, popped: list[bytes] | None, **options: Any) -> list[bytes] | None:
            if popped and (refusal := self._refusal(popped[1])):
                keep(*refusal)
                return None
            return popped

        def _refusal(self, item: bytes) -> tuple[Any, str] | None:
            content = None
            try:
                content = loads(item.decode())
                message = self.Message(content, channel=self, accept={"application/json"})
                if not {"exchange", "routing_key"} <= message.delivery_info.keys():
                    raise KeyError("delivery_info")
                body = message.decode()
                if "task" in message.headers:
                    name, (args, kwargs, _) = message.headers["task"], body
                else:
                    name, args, kwargs = body["task"], body.get("args"), body.get("kwargs")
                if name in app.tasks and name.startswith("tierline."):
                    return None
            except Exception as error:
                cause = type(error).__name__
                # Only a bare submission says whose it is, and so can be erased.
                content = content if isinstance(content, dict) and "workflow" in content else None
                return content, f"it cannot be read as a Celery task ({cause}); {_HOW_TO_SEND}"
            return kwargs or args, (
                f"there is no Celery task {name!a:.80}; "
                "send `tierline.submit`, with the workflow's name in `workflow`"
            )

    redis.Transport.Channel = Channel
