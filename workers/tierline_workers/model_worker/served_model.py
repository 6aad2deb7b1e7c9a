"""A tier's model as a worker holds it: loaded, warmed, asked and unloaded."""

import ctypes
import gc
import hashlib
import math
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tierline.base.errors import ConfigError, suggest
from tierline.config.model import Config
from tierline.config.tier import Tier, WorkerTier
from tierline.project.project import Project
from tierline.wire.model import ModelAnswer, ModelRequest
from tierline_workers.convert.files import Progress, resolve_model
from tierline_workers.llama.question import Outcome, Question

if TYPE_CHECKING:
    from tierline_workers.llama.chat import LlamaModel
    from tierline_workers.llama.embedder import Embedder

_SAMPLE_BYTES = 2**20
# It takes every path that a step does: a prompt in one batch, a grammar, scores, single tokens.
_WARM_UP = ModelRequest(
    messages=[{"role": "user", "content": "Is this model ready for its first request?"}],
    max_output_tokens=8,
    output_schema={
        "type": "object",
        "properties": {"ready": {"type": "string"}},
        "required": ["ready"],
    },
    wants_confidence=True,
)


class ServedModel:
    """For one thread, but for `forget`."""

    def __init__(self, path: Path, tier: Tier, threads: int, *, is_shared: bool = False) -> None:
        self.path, self.tier, self.threads, self._is_shared = path, tier, threads, is_shared
        self._model: LlamaModel | Embedder | None = None
        self._weights = ""
        self.load_s = 0.0
        """How long the last load took."""

    @classmethod
    def of_tier(cls, project: Project, name: str, threads: int, progress: Progress) -> Self:
        """With its file fetched, but not yet loaded. Raises ConfigError."""
        tier = worker_tier(project.config, name)
        try:
            path = resolve_model(tier.model, base_dir=project.folder, progress=progress)
        except ConfigError as error:
            raise project.file.error(["tiers", name, "model"], str(error)) from None
        return cls(path, tier, threads, is_shared=has_several_workers(project.config, tier.model))

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    def forget(self, attempt_ids: Container[str | None]) -> set[str]:
        """Drops these attempts' prompts and answers. Returns the attempts that are still warm."""
        return model.forget(attempt_ids) if (model := self._model) else set()

    def load(self, *, warm: bool = True) -> None:
        """Raises ConfigError."""
        # Only now: llama.cpp's threads learn how to wait when the library is first loaded.
        from tierline_workers.llama.chat import LlamaModel
        from tierline_workers.llama.embedder import Embedder

        started_s, tier = time.monotonic(), self.tier
        if tier.is_learned:
            self._model = Embedder(self.path, threads=self.threads, is_shared=self._is_shared)
        else:
            self._model = LlamaModel(
                self.path,
                context_tokens=tier.context_tokens,
                threads=self.threads,
                params=tier.params,
                is_shared=self._is_shared,
            )
        self._weights = _identify(self.path)
        if warm:
            # Its outcome is of no interest: a very small context may not even hold it.
            list(self.answer([Question(_WARM_UP, math.inf)]))
        self.load_s = time.monotonic() - started_s

    def unload(self) -> None:
        if self._model is not None:
            self._model.close()
        self._model = None
        gc.collect()
        # Only glibc has this, and needs it to hand small freed blocks back to the system.
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, Outcome]]:
        """Each question's place and outcome, as soon as it is known."""
        assert self._model is not None
        for place, outcome in self._model.answer(questions):
            if isinstance(outcome, ModelAnswer):
                outcome = outcome.model_copy(update={"weights": self._weights})
            yield place, outcome


def worker_tier(config: Config, name: str) -> WorkerTier:
    """Raises ConfigError."""
    if name not in (tiers := config.worker_tiers):
        raise ConfigError(f"'{name}' is not a llama.cpp or learned tier; {suggest(name, tiers)}")
    return tiers[name]


def has_several_workers(config: Config, model: str) -> bool:
    return sum(t.instances for t in config.worker_tiers.values() if t.model == model) > 1


def _identify(path: Path) -> str:
    """The header names the quantisation and the tail samples the weights; all would take long."""
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        file.seek(max(size_bytes - _SAMPLE_BYTES, 0))
        digest = hashlib.sha256(head + file.read()).hexdigest()[:12]
    return f"{path.name} ({size_bytes} bytes, {digest})"
