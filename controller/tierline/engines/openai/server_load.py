"""A server's queue depth and KV-cache use, from its Prometheus metrics."""

import logging
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tierline.config.environment import may_use_proxy
from tierline.config.tier import Credentials
from tierline.engines.openai.keys import OpenAIKeys
from tierline.wire.dialects import DIALECTS
from tierline.wire.model import Load

log = logging.getLogger(__name__)

_REFRESH_S = 1
_STALE_S = 10
_FIRST_WAIT_S = 1
_TIMEOUT_S = 3
# Past this a figure is a server's mistake.
_MOST = 10**15


class LoadWatch:
    """Reads only when asked, so an idle runner sends nothing."""

    def __init__(
        self,
        tier: OpenAIKeys,
        credentials: Credentials,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._dialect = DIALECTS[tier.dialect_name]
        self._clock = clock
        base_url, api_key = tier.base_url, credentials.api_key
        self._url = tier.metrics_url or base_url.rstrip("/").removesuffix("/v1") + "/metrics"
        # The key and the headers are for the tier's own server only.
        is_own = urlsplit(self._url)[:2] == urlsplit(base_url)[:2]
        self._headers = httpx2.Headers()
        if is_own:
            self._headers.update({"Authorization": f"Bearer {api_key}"} if api_key else {})
            self._headers.update({**tier.headers, **credentials.headers})
        is_counted = "instances" in tier.model_fields_set or tier.is_hardware
        self._unknown = Load(instances=tier.instances if is_counted else None)
        self._reading = (-float("inf"), self._unknown)
        self._asked_at_s: float | None = None
        self._is_failing = False
        self._fetching = threading.Lock()
        self._client: httpx2.Client | None = None

    def read(self) -> Load:
        if self._dialect.queue_metric is None:
            return self._unknown
        now_s, asked_at_s = self._clock(), self._asked_at_s
        is_due = asked_at_s is None or now_s - asked_at_s >= _REFRESH_S
        if is_due and self._fetching.acquire(blocking=False):
            self._asked_at_s = now_s
            thread = threading.Thread(target=self._refresh, name="server-load", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                self._fetching.release()
            else:
                thread.join(_FIRST_WAIT_S if asked_at_s is None else 0)
        read_at_s, load = self._reading
        return load if now_s - read_at_s < _STALE_S else self._unknown

    def _refresh(self) -> None:
        try:
            self._client = self._client or httpx2.Client(
                timeout=_TIMEOUT_S, trust_env=may_use_proxy(self._url)
            )
            page = self._client.get(self._url, headers=self._headers).raise_for_status().text
            self._reading = (self._clock(), self._parse(page))
            self._is_failing = False
        except Exception as error:
            if not self._is_failing:
                where = urlsplit(self._url).hostname
                log.warning("no metrics from %s (%s)", where, type(error).__name__)
            self._is_failing = True
        finally:
            self._fetching.release()

    def _parse(self, page: str) -> Load:
        """A server with several engines has a series for each."""
        waiting = _samples(page, self._dialect.queue_metric or "")
        used = [share for name in self._dialect.kv_cache_metrics for share in _samples(page, name)]
        return Load(
            instances=self._unknown.instances,
            server_queue_depth=sum(waiting) if waiting else None,
            kv_cache_use=min(max(used), 1) if used else None,
        )


def _samples(page: str, name: str) -> list[float]:
    # Only its own lines: parsing the thousands of others would hold up the runner's threads.
    lines = "\n".join(line for line in page.split("\n") if line.startswith(name))
    samples = (s for family in text_string_to_metric_families(lines) for s in family.samples)
    return [s.value for s in samples if s.name == name and 0 <= s.value < _MOST]
