"""Decides when a model worker has its model in memory, and cores to run it on."""

import logging
import time

from tierline_workers.model_worker.cores import CoreClaim
from tierline_workers.model_worker.reserve import Reserve
from tierline_workers.model_worker.served_model import ServedModel

log = logging.getLogger(__name__)

_CLAIM_EVERY_S = 2


class Loader:
    """Starts with the model loaded. For the thread that asks the model."""

    def __init__(
        self,
        model: ServedModel,
        cores: CoreClaim,
        reserve: Reserve,
        unload_after_s: float | None,
    ) -> None:
        self._model, self._cores, self._reserve = model, cores, reserve
        self._unload_after_s = unload_after_s
        self._used_s = self._claimed_s = time.monotonic()
        self._backlog_since_s: float | None = None

    def note_use(self) -> None:
        self._used_s = time.monotonic()

    def tend(self) -> None:
        """Call it often, between requests. Raises ConfigError, and Redis's errors."""
        now_s = time.monotonic()
        if not self._model.is_loaded:
            self._load_if_needed(now_s)
        elif (
            self._unload_after_s is not None
            and now_s - self._used_s >= self._unload_after_s
            and self._reserve.leave_if_spare()
        ):
            self._model.unload()
            self._cores.release()
            log.info("unloaded the model after %g s without a request", self._unload_after_s)
        elif not self._cores.cpus and now_s - self._claimed_s >= _CLAIM_EVERY_S:
            # The worker that this one replaces may have gone by now.
            self._claimed_s = now_s
            if self._cores.take(self._model.threads):
                self._cores.report(self._model.threads)

    def _load_if_needed(self, now_s: float) -> None:
        since_s = self._backlog_since_s or now_s
        is_needed, waiting = self._reserve.join_if_needed(
            load_s=self._model.load_s, backlog_s=now_s - since_s
        )
        self._backlog_since_s = since_s if waiting and not is_needed else None
        if is_needed:
            self._cores.take(self._model.threads)
            self._model.load()
            self.note_use()
            log.info("loaded the model again in %.2f s", self._model.load_s)
            self._cores.report(self._model.threads)
