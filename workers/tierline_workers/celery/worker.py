"""Runs a Celery worker here, on its own Redis transport. Other apps in the process keep kombu's."""

import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import kombu
from celery import Celery, bootsteps, signals
from celery.exceptions import SecurityWarning
from celery.worker.request import Request
from kombu.transport import redis, virtual
from kombu.utils.json import loads

# Of tasks and queues. A tool may reach this app as Celery's default, for queues of its own.
_OURS = "tierline."


def worker_name(role: str) -> str:
    return f"{role}-{os.getpid()}@{socket.gethostname()}"


def run_worker(
    app: Celery, *, on_ready: Callable[[], None], on_stop: Callable[[], None], **options: Any
) -> None:
    """Returns once SIGTERM or Ctrl-C has stopped it and its tasks have ended."""
    was_asked_to_stop = threading.Event()
    signals.worker_shutting_down.connect(lambda **_: was_asked_to_stop.set(), weak=False)
    signals.worker_ready.connect(lambda **_: on_ready(), weak=False)
    signals.worker_shutting_down.connect(lambda **_: on_stop(), weak=False)
    # With a receiver here, Celery leaves logging and standard output as they are.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    # Celery's warning against root is about pickle, which is never accepted.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    app.set_current()
    app.set_default()
    worker_class: Any = app.Worker
    worker = worker_class(
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
        redirect_stdouts=False,
        **options,
    )
    worker.start()
    if not was_asked_to_stop.is_set():
        sys.exit("Error: the Celery worker failed, for the reason above; start it again")


def stop_worker() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def between_tasks(app: Celery, queue: str, wants_more: Callable[[], bool], every_s: float) -> None:
    """The worker's own thread calls `wants_more`, and leaves `queue` alone while it is false."""

    class Intake(bootsteps.StartStopStep):
        """Started again with each new connection to Redis."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        _ticking: Any = None

        def start(self, consumer: Any) -> None:
            self._ticking = consumer.timer.call_repeatedly(every_s, self._tick, (consumer,))

        def stop(self, consumer: Any) -> None:
            if self._ticking:
                self._ticking.cancel()

        shutdown = stop

        def _tick(self, consumer: Any) -> None:
            is_taking = consumer.task_consumer.consuming_from(queue)
            if wants_more() != is_taking:
                (consumer.cancel_task_queue if is_taking else consumer.add_task_queue)(queue)

    app.steps["consumer"].add(Intake)


def use_own_transport(app: Celery, on_unreadable: Callable[[Any, str], None]) -> None:
    """`on_unreadable` gets what a message says, if that can be read, and why it is no task.

    Celery's hooks come too late for that: it drops some such messages with only a line in the log,
    and stops at others.
    """

    class ScreeningChannel(redis.Channel):
        QoS = _QoS

        def _create_client(self, asynchronous: bool = False) -> Any:
            client = super()._create_client(asynchronous)  # type: ignore[misc]
            client.set_response_callback("BRPOP", self._screen)
            return client

        def _screen(self, popped: list[bytes] | None, **options: Any) -> list[bytes] | None:
            is_ours = popped and popped[0].startswith(_OURS.encode())
            if popped and is_ours and (refusal := _refusal(app, self, popped[1])):
                on_unreadable(*refusal)
                return None
            return popped

    class Transport(redis.Transport):
        Channel = ScreeningChannel

    class Connection(kombu.Connection):
        # The setting `broker_transport` is ignored for a redis+socket:// URL.
        def get_transport_cls(self) -> Any:
            return Transport

    app.amqp.Connection = Connection


class _QoS(redis.QoS):
    """kombu frees a prefetch slot only once Redis has taken the acknowledgement. With every slot
    lost so, a worker asks for nothing more, never finds its connection dead, and looks alive."""

    def ack(self, delivery_tag: str) -> None:
        try:
            super().ack(delivery_tag)
        except Exception:
            # Redis offers the message again, and every message may safely come twice.
            virtual.QoS.ack(self, delivery_tag)
            raise


def _refusal(app: Celery, channel: Any, item: bytes) -> tuple[Any, str] | None:
    """It reads the message as Celery is about to."""
    content = None
    try:
        content = loads(item.decode())
        message = channel.Message(content, channel=channel, accept={"application/json"})
        if not {"exchange", "routing_key"} <= message.delivery_info.keys():
            raise KeyError("delivery_info")
        if not isinstance(body := message.decode(), list):
            raise TypeError
        args, kwargs, _ = body
        content, name = kwargs or args, message.headers["task"]
        if not (name in app.tasks and name.startswith(_OURS)):
            return content, (
                f"there is no Celery task {name!a:.80}; "
                "send `tierline.submit`, with the workflow's name in `workflow`"
            )
        _, _ = Request(message, app=app, body=body, decoded=True).time_limits
        return None
    except Exception as error:
        # Only a submission says whose it is, and so can be erased.
        is_submission = isinstance(content, dict) and "workflow" in content
        return content if is_submission else None, (
            f"it cannot be read as a Celery task ({type(error).__name__}); "
            "send it with Celery's `send_task`, as JSON in protocol 2"
        )
