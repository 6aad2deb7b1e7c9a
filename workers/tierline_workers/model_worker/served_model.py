"""A tier's model as a worker holds it: loaded, warmed, asked and unloaded."""

import ctypes
import gc
import hashlib
import math
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tierline.config.model import Config
from tierline.config.tier import Tier
from tierline.wire.model import EngineError, ModelAnswer, ModelRequest
from tierline_workers.llama.params import SamplingParams, parse_params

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


@dataclass(frozen=True)
class Question:
    request: ModelRequest
    timeout_s: float
    on_text: Callable[[str], None] | None = None
    attempt_id: str | None = None


class ServedModel:
    """For one thread, but for `forget`."""

    def __init__(self, path: Path, tier: Tier, threads: int, *, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        self.path, self._tier, self.threads = path, tier, threads
        self._model: LlamaModel | Embedder | None = None
        self._weights = ""
        self.load_s = 0.0
        """How long the last load took."""

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    @property
    def keeps_prompts(self) -> bool:
        return not self._tier.is_learned

    def forget(self, attempt_ids: Container[str | None]) -> set[str]:
        """Drops these attempts' prompts and answers. Returns the attempts that are still warm."""
        from tierline_workers.llama.chat import LlamaModel

        model = self._model
        return model.forget(attempt_ids) if isinstance(model, LlamaModel) else set()

    def load(self, *, warm: bool = True) -> None:
        """Raises ConfigError."""
        # Only now: llama.cpp's threads learn how to wait when the library is first loaded.
        from tierline_workers.llama import native
        from tierline_workers.llama.chat import LlamaModel
        from tierline_workers.llama.embedder import Embedder

        started_s, tier = time.monotonic(), self._tier
        native.share_weights(self._is_shared)
        if tier.is_learned:
            self._model = Embedder(self.path, threads=self.threads)
        else:
            self._model = LlamaModel(
                self.path,
                context_tokens=tier.context_tokens,
                threads=self.threads,
                params=tier.params,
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

    def answer(
        self, questions: Sequence[Question]
    ) -> Iterator[tuple[int, ModelAnswer | EngineError]]:
        """Each question's place and outcome, as soon as it is known."""
        from tierline_workers.llama.embedder import Embedder

        model = self._model
        assert model is not None
        if isinstance(model, Embedder):
            outcomes = model.answer_together([(q.request, q.timeout_s) for q in questions])
        else:
            outcomes = enumerate(self._generate(model, question) for question in questions)
        for place, outcome in outcomes:
            if isinstance(outcome, ModelAnswer):
                outcome = outcome.model_copy(update={"weights": self._weights})
            yield place, outcome

    def _generate(self, model: "LlamaModel", question: Question) -> ModelAnswer | EngineError:
        request = question.request
        known = {k: v for k, v in request.params.items() if k in SamplingParams.model_fields}
        sampling = parse_params(known | self._tier.params)
        try:
            return model.generate(
                request,
                timeout_s=question.timeout_s,
                on_text=question.on_text,
                sampling=sampling,
                tenant=request.tenant,
                attempt_id=question.attempt_id,
            )
        except EngineError as error:
            return error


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
