"""Names and settings that the controller and the workers share on Redis."""

import base64
import json
import logging
import re
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlsplit
from uuid import uuid4

from celery import Celery
from kombu import Connection
from kombu.exceptions import KombuError
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from tierline.base.errors import ConfigError, Unavailable
from tierline.base.secrets import could_be_misread, note_password_in
from tierline.config.environment import BROKER_URL

log = logging.getLogger(__name__)

# A task's name is also its queue's.
SUBMIT = "tierline.submit"
WAKE = "tierline.wake"
GENERATE = "tierline.generate"

BROKER_ERRORS = (KombuError, RedisError, OSError)
_SOCKET_TIMEOUT_S = 5

# Scores are expiry times on Redis's own clock, so that hosts' clocks need not agree.
_JOIN_POOL = """
redis.call('ZADD', KEYS[1], redis.call('TIME')[1] + ARGV[2], ARGV[1])
"""
_READ_POOL = """
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', '(' .. redis.call('TIME')[1])
return redis.call('ZRANGE', KEYS[1], 0, -1)
"""
# The epoch lies with the counts, so that it goes when they do. No tier's name has a space.
_STARTS_KEY = "tierline:starts"
_EPOCH = "the epoch"


class _App(Celery):
    """Goes to its own Redis and stores no result, whatever a user's CELERY_* variables say."""

    backend_cls = "disabled"

    def __init__(self, url: str) -> None:
        super().__init__("tierline", set_as_current=False)
        self._url = url

    def connection_for_read(self, url: str | None = None, **options: Any) -> Connection:
        return super().connection_for_read(self._url, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Connection:
        return super().connection_for_write(self._url, **options)


class Broker:
    def __init__(self, url: str) -> None:
        note_password_in(url)
        # Celery's manual spells these CERT_REQUIRED and so on, which redis-py refuses.
        url = re.sub(r"(?<=[?&]ssl_cert_reqs=)CERT_(\w+)", lambda named: named[1].lower(), url)
        try:
            if could_be_misread(url, "/?#"):
                raise ValueError
            self.redis: Redis = Redis.from_url(
                url.replace("redis+socket://", "unix://").replace("virtual_host=", "db="),
                decode_responses=True,
                socket_timeout=_SOCKET_TIMEOUT_S,
                socket_connect_timeout=2,
                max_connections=4096,
                # Once, for a pooled connection that died with an earlier Redis.
                retry=Retry(NoBackoff(), 1),
            )
        except ValueError:
            raise ConfigError(
                f"{BROKER_URL} is not a Redis URL; write it as redis://:password@host:6379/0, "
                "with any /, ? or # in the password percent-encoded"
            ) from None
        parts = urlsplit(url)
        self.address = parts.netloc.rpartition("@")[2] or parts.path
        _check_tls_options(parts)
        self.app = _App(url)
        self.app.conf.update(
            broker_read_url=url,
            broker_write_url=url,
            # Given no option, kombu verifies nothing. Options in the URL replace this one, and
            # redis-py then verifies the chain and the host's name unless they say otherwise.
            broker_use_ssl=parts.scheme == "rediss" and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
            accept_content=["json"],
            task_ignore_result=True,
            task_publish_retry_policy={"max_retries": 1, "interval_start": 0},
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            worker_enable_remote_control=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
            broker_transport_options={
                "socket_timeout": _SOCKET_TIMEOUT_S,
                "socket_connect_timeout": 2,
                # Every message may safely come twice, so a dead worker's are offered again soon.
                "visibility_timeout": 30,
                "unacked_restore_throttle": 1,
                # A worker whose link is back is in its pool at once, but takes no request until
                # its dead connection is noticed: within 11 s, and at the default within 51 s.
                "health_check_interval": 5,
            },
        )

    def wake_runners(self, count: int = 1) -> None:
        """A lost wake-up only delays a task until the next sweep."""
        try:
            for _ in range(count):
                self.send(WAKE, WAKE)
        except BROKER_ERRORS as error:
            log.warning("cannot wake a runner through Redis at %s: %s", self.address, error)

    def send(self, task_name: str, queue: str, **kwargs: str) -> None:
        self.app.send_task(task_name, kwargs=kwargs, queue=queue, ignore_result=True)

    def take_waiting(self, queue: str, most: int) -> list[dict[str, str]]:
        """The arguments of a queue's oldest messages, in one round trip and with no wait.

        They are never offered again, so their sender must notice if this process dies.
        """
        taken = []
        for message in self.redis.rpop(queue, most) or []:
            try:
                _, kwargs, _ = json.loads(base64.b64decode(json.loads(str(message))["body"]))
                taken.append(dict(kwargs))
            except (ValueError, TypeError, KeyError):
                log.warning("dropped a message on %s that is not a Celery task", queue)
        return taken

    def ping(self) -> None:
        try:
            self.redis.ping()
        except RedisError as error:
            fix = f"start it (`tierline up`), or check {BROKER_URL}"
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                fix = (
                    f"in {BROKER_URL}, name the host as its certificate does, "
                    "and a private CA with ?ssl_ca_certs=/path/to/ca.pem"
                )
            raise Unavailable(
                f"cannot reach Redis at {self.address} ({str(error).rstrip('.')}); {fix}"
            ) from None

    def join_pool(self, tier: str, worker_id: str, for_s: int) -> None:
        self.redis.eval(_JOIN_POOL, 1, _pool_key(tier), worker_id, str(for_s))

    def leave_pool(self, tier: str, worker_id: str) -> None:
        self.redis.zrem(_pool_key(tier), worker_id)

    def pool(self, tier: str) -> frozenset[str]:
        """The ids of a tier's live model workers."""
        return frozenset(self.redis.eval(_READ_POOL, 1, _pool_key(tier)))

    def note_start(self, tier: str = "") -> None:
        """Counts the start of a tier's model worker, or with no tier of a runner."""
        try:
            counting = self.redis.pipeline()
            counting.hsetnx(_STARTS_KEY, _EPOCH, uuid4().hex)
            counting.hincrby(_STARTS_KEY, tier)
            counting.execute()
        except RedisError as error:
            log.warning("cannot count this start in Redis at %s: %s", self.address, error)

    def starts(self) -> tuple[str, dict[str, int]]:
        """A name for the time since Redis was last empty, and the starts in it, by tier."""
        counts = {str(tier): str(count) for tier, count in self.redis.hgetall(_STARTS_KEY).items()}
        epoch = counts.pop(_EPOCH, "")
        return epoch, {tier: int(count) for tier, count in counts.items()}


def _check_tls_options(url: SplitResult) -> None:
    for name, value in parse_qsl(url.query):
        if name.startswith("ssl_") and url.scheme != "rediss":
            raise ConfigError(f"{BROKER_URL} has {name} but no TLS; begin it with rediss://")
        if name == "ssl_cert_reqs" and value not in ("required", "optional", "none"):
            raise ConfigError(f"{BROKER_URL} has an unknown {name}; leave it out, to verify")
        if name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile") and not Path(value).is_file():
            raise ConfigError(f"{name} in {BROKER_URL} is no file ({value}); give its full path")


def tier_queue(tier: str) -> str:
    return f"tierline.tier.{tier}"


def _pool_key(tier: str) -> str:
    return f"tierline:pool:{tier}"
