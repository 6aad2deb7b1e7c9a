"""Has a model worker forget the prompts and answers whose content was erased or has expired."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from redis import Redis, RedisError

from tierline.retention import warm_prompts
from tierline_workers.model_worker.served_model import ServedModel


class Forgetter:
    def __init__(self, redis: Redis, model: ServedModel) -> None:
        self._redis, self._model = redis, model
        self._attempt_ids: set[str] = set()
        """Those whose text the model may hold."""
        self._lock = threading.Lock()

    def forget_what_is_gone(self) -> None:
        """From any thread. It waits for the request in hand."""
        with self._lock:
            self._forget()

    @contextmanager
    def reading(self, attempt_ids: Sequence[str]) -> Iterator[None]:
        """Around the model's work on these attempts."""
        with self._lock:
            if attempt_ids and not self._model.tier.is_learned:
                self._forget()
                self._attempt_ids.update(attempt_ids)
                with suppress(RedisError):
                    warm_prompts.permit(self._redis, attempt_ids)
            yield

    def _forget(self) -> None:
        if not self._attempt_ids:
            return
        permitted: set[str] = set()
        with suppress(RedisError):
            permitted = warm_prompts.permitted_among(self._redis, list(self._attempt_ids))
        held = self._model.forget(self._attempt_ids - permitted)
        dropped, self._attempt_ids = permitted - held, held
        with suppress(RedisError):
            warm_prompts.revoke(self._redis, dropped)
