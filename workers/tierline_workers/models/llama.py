"""Answers model requests with a GGUF model, in this process."""

import codecs
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierline.errors import ConfigError
from tierline.steps.engine import EngineError, ModelAnswer, ModelRequest, Timing, Usage
from tierline_workers.models.confidence import ConfidenceMeter
from tierline_workers.models.context import BATCH_TOKENS, Context
from tierline_workers.models.params import SamplingParams, parse_params
from tierline_workers.models.prompt import Prompt, build_prompt
from tierline_workers.models.sampler import Sampler
from tierline_workers.models.vocabulary import Vocabulary


@dataclass
class _Generation:
    """One request's progress. Its times are on the monotonic clock."""

    prompt: Prompt
    asked_s: float
    timeout_s: float
    started_s: float
    first_token_s: float | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reply: str = ""
    meter: ConfidenceMeter | None = None

    def check_deadline(self) -> None:
        if time.monotonic() - self.asked_s >= self.timeout_s:
            raise EngineError(
                "timeout",
                f"the local model did not finish in {self.timeout_s:g} s",
                partial=self.answer(finished=False),
            )

    def answer(self, *, finished: bool) -> ModelAnswer:
        calls = self.prompt.tool_calls(self.reply) if finished else []
        return ModelAnswer(
            text=self.prompt.text(self.reply),
            tool_calls=calls,
            finish_reason="tool_calls" if calls else "stop" if finished else "length",
            confidence=self.meter.confidence if self.meter else None,
            usage=Usage(
                input_tokens=self.input_tokens,
                cached_input_tokens=self.cached_tokens,
                output_tokens=self.output_tokens,
            ),
            timing=Timing(
                queue_ms=(self.started_s - self.asked_s) * 1000,
                inference_ms=(time.monotonic() - self.started_s) * 1000,
                first_token_ms=self.first_token_s and (self.first_token_s - self.started_s) * 1000,
            ),
        )


class LlamaModel:
    """Safe to share between threads, which take turns. Create it after forking, not before."""

    def __init__(
        self, path: Path, *, context_tokens: int | None, threads: int, params: dict[str, Any]
    ) -> None:
        """Raises ConfigError."""
        self._sampling = parse_params(params)
        if threads < 1:
            raise ConfigError(f"threads is {threads}; set it to 1 or more")
        self._context = Context(path, context_tokens=context_tokens, threads=threads)
        self._vocabulary = Vocabulary(self._context.model, str(path))
        self._lock = threading.Lock()
        self._is_closed = False

    def close(self) -> None:
        """Free the model and its caches now, after any generation under way. May be repeated."""
        with self._lock:
            self._is_closed = True
            self._context.close()

    @property
    def context_tokens(self) -> int:
        return self._context.size_tokens

    def generate(
        self,
        request: ModelRequest,
        *,
        timeout_s: float,
        on_text: Callable[[str], None] | None = None,
        sampling: SamplingParams | None = None,
    ) -> ModelAnswer:
        """Raises EngineError.

        `on_text` gets the answer's text piece by piece, and may raise to stop the generation.
        `sampling` replaces the model's own `params` for this request.
        """
        asked_s = time.monotonic()
        if not self._lock.acquire(timeout=min(max(timeout_s, 0), threading.TIMEOUT_MAX)):
            waited = Timing(queue_ms=(time.monotonic() - asked_s) * 1000)
            raise EngineError(
                "timeout",
                f"the local model was busy for {timeout_s:g} s",
                partial=ModelAnswer(
                    finish_reason="length",
                    usage=Usage(input_tokens=0, output_tokens=0),
                    timing=waited,
                ),
            )
        try:
            if self._is_closed:
                raise RuntimeError("the model was closed; load it again")
            started_s = time.monotonic()
            prompt = build_prompt(request)
            tokens = self._vocabulary.encode_chat(prompt.turns)
            self._check_fit(len(tokens), request.max_output_tokens)
            generation = _Generation(prompt, asked_s, timeout_s, started_s)
            if request.wants_confidence:
                generation.meter = ConfidenceMeter(expects_json=prompt.has_schema)
            sampler = Sampler(self._vocabulary, sampling or self._sampling, prompt.grammar)
            with closing(sampler):
                self._read_prompt(generation, tokens)
                finished = self._write_reply(
                    generation, sampler, request.max_output_tokens, on_text or (lambda _: None)
                )
            return generation.answer(finished=finished)
        finally:
            self._lock.release()

    def _check_fit(self, input_tokens: int, max_output_tokens: int) -> None:
        if max_output_tokens < 1:
            raise EngineError(
                "bad_request", f"max_output_tokens is {max_output_tokens}; set it to 1 or more"
            )
        if not input_tokens:
            raise EngineError("bad_request", "the prompt is empty; send some text")
        if input_tokens + max_output_tokens > self.context_tokens:
            raise EngineError(
                "context_overflow",
                f"{input_tokens} prompt tokens and up to {max_output_tokens} output tokens exceed "
                f"the maximum context length of {self.context_tokens}; shorten either, "
                "or raise context_tokens",
            )

    def _read_prompt(self, generation: _Generation, tokens: list[int]) -> None:
        generation.input_tokens = generation.cached_tokens = self._context.reuse(tokens)
        for start in range(generation.cached_tokens, len(tokens), BATCH_TOKENS):
            generation.check_deadline()
            self._context.read(tokens[start : start + BATCH_TOKENS])
            generation.input_tokens = len(self._context.tokens)

    def _write_reply(
        self,
        generation: _Generation,
        sampler: Sampler,
        max_output_tokens: int,
        on_text: Callable[[str], None],
    ) -> bool:
        """Whether the reply came to its own end."""
        prompt = generation.prompt
        # A token may end inside a character.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while True:
            logits = self._context.logits(self._vocabulary.size)
            token = sampler.pick(logits)
            generation.first_token_s = generation.first_token_s or time.monotonic()
            generation.output_tokens += 1
            if self._vocabulary.is_end(token):
                return True
            shown = len(prompt.text(generation.reply))
            generation.reply += decoder.decode(self._vocabulary.piece(token))
            if meter := generation.meter:
                meter.expects_json = prompt.expects_json(generation.reply)
                meter.add(self._spelling(token), partial(self._odds, sampler, logits, token))
            sampler.accept(token)
            if fresh := prompt.text(generation.reply)[shown:]:
                on_text(fresh)
            # After a closing brace there is no need to ask the model for its end token.
            if prompt.expects_json(generation.reply) and sampler.satisfied():
                return True
            if generation.output_tokens == max_output_tokens:
                return False
            generation.check_deadline()
            self._context.read([token])

    def _odds(self, sampler: Sampler, logits: NDArray[np.float32], token: int) -> dict[str, float]:
        return {self._spelling(each): p for each, p in sampler.odds(logits, token).items()}

    def _spelling(self, token: int) -> str:
        # Losslessly, so that tokens which are parts of characters stay apart.
        return self._vocabulary.piece(token).decode(errors="surrogateescape")
