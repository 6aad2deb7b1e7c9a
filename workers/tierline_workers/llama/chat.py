"""Answers model requests with a GGUF model, in this process."""

import codecs
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierline.base.errors import ConfigError
from tierline.wire.confidence import ConfidenceMeter
from tierline.wire.model import EngineError, ModelAnswer, ModelRequest, Timing, Usage
from tierline_workers.llama import native
from tierline_workers.llama.context import BATCH_TOKENS, Context
from tierline_workers.llama.params import SamplingParams, parse_params
from tierline_workers.llama.prompt import Prompt, build_prompt
from tierline_workers.llama.question import Outcome, Question
from tierline_workers.llama.sampler import Sampler
from tierline_workers.llama.speculation import Guesser, SplitMemory
from tierline_workers.llama.vocabulary import Vocabulary


@dataclass
class _Generation:
    """One request's progress. Its times are on the monotonic clock."""

    prompt: Prompt
    timeout_s: float
    started_s: float
    on_text: Callable[[str], None] | None
    first_token_s: float | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reply: str = ""
    meter: ConfidenceMeter | None = None
    # A token may end inside a character.
    _decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
    )

    def write(self, piece: bytes, odds: Callable[[], Mapping[str, float]] | None = None) -> None:
        """Add a token to the reply. One without `odds` was forced, and so certain."""
        self.output_tokens += 1
        shown = len(self.prompt.text(self.reply))
        self.reply += self._decoder.decode(piece)
        if self.meter:
            spelling = _spelling(piece)
            self.meter.expects_json = self.prompt.expects_json(self.reply)
            self.meter.add(spelling, odds or (lambda: {spelling: 1.0}))
        if self.on_text and (fresh := self.prompt.text(self.reply)[shown:]):
            self.on_text(fresh)

    def check_deadline(self) -> None:
        if time.monotonic() - self.started_s >= self.timeout_s:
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
                inference_ms=(time.monotonic() - self.started_s) * 1000,
                first_token_ms=self.first_token_s and (self.first_token_s - self.started_s) * 1000,
            ),
        )


class LlamaModel:
    """Safe to share between threads, which take turns. Create it after forking, not before."""

    def __init__(
        self,
        path: Path,
        *,
        context_tokens: int | None,
        threads: int,
        params: dict[str, Any],
        is_shared: bool = False,
        skips_forced: bool = True,
    ) -> None:
        """Raises ConfigError. `skips_forced` is there to measure that shortcut."""
        self._skips_forced = skips_forced
        parse_params(params)
        self._params = params
        if threads < 1:
            raise ConfigError(f"threads is {threads}; set it to 1 or more")
        self._model = native.Model(path, is_shared=is_shared)
        self._context = Context(self._model, context_tokens=context_tokens, threads=threads)
        self._vocabulary = Vocabulary(self._model)
        self._splits = SplitMemory()
        self._lock = threading.Lock()

    def close(self) -> None:
        """Free the model now, after any generation under way. May be repeated."""
        with self._lock:
            self._model.close()

    def forget(self, attempt_ids: Container[str | None]) -> set[str]:
        """Drop these attempts' prompts and answers. Returns the attempts that are still warm."""
        with self._lock:
            return self._context.forget(attempt_ids) if self._model.close.alive else set()

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, Outcome]]:
        """Each question's place and outcome, one after the other."""
        for place, question in enumerate(questions):
            try:
                yield place, self.generate(**vars(question))
            except EngineError as error:
                yield place, error

    def generate(
        self,
        request: ModelRequest,
        *,
        timeout_s: float,
        on_text: Callable[[str], None] | None = None,
        attempt_id: str | None = None,
    ) -> ModelAnswer:
        """Raises EngineError.

        `on_text` gets the answer's text piece by piece, and may raise to stop the generation.
        Of what was read for another tenant, only the same whole system prompt is reused.
        """
        known = {k: v for k, v in request.params.items() if k in SamplingParams.model_fields}
        sampling = parse_params(known | self._params)
        with self._lock:
            self._model.check_open()
            started_s = time.monotonic()
            prompt = build_prompt(request)
            tokens = self._vocabulary.encode_chat(prompt.turns)
            self._check_fit(len(tokens), request.max_output_tokens)
            generation = _Generation(prompt, timeout_s, started_s, on_text)
            if request.wants_confidence:
                generation.meter = ConfidenceMeter(expects_json=prompt.has_schema)
            with closing(Sampler(self._vocabulary, sampling, prompt.grammar)) as sampler:
                guesser = self._guesser(sampler, prompt, request.tenant)
                guess = self._guess(guesser, request.max_output_tokens)
                guess = [] if guesser.ends_reply else guess
                guess = self._read_prompt(generation, tokens, guess, request.tenant, attempt_id)
                finished = self._write_reply(
                    generation, sampler, guesser, guess, request.max_output_tokens
                )
            return generation.answer(finished=finished)

    def _check_fit(self, input_tokens: int, max_output_tokens: int) -> None:
        if max_output_tokens < 1:
            raise EngineError(
                "bad_request", f"max_output_tokens is {max_output_tokens}; set it to 1 or more"
            )
        if not input_tokens:
            raise EngineError("bad_request", "the prompt is empty; send some text")
        if input_tokens + max_output_tokens > self._context.size_tokens:
            raise EngineError(
                "context_overflow",
                f"{input_tokens} prompt tokens and up to {max_output_tokens} output tokens exceed "
                f"the maximum context length of {self._context.size_tokens}; shorten either, "
                "or raise context_tokens",
            )

    def _guesser(self, sampler: Sampler, prompt: Prompt, tenant: str | None) -> Guesser:
        instructions = tuple(turn for turn in prompt.turns if turn.role == "system")
        grammar = sampler.grammar if self._skips_forced else None
        step = (tenant, instructions, prompt.grammar)
        return Guesser(self._vocabulary, grammar, self._splits, step)

    def _guess(self, guesser: Guesser, room_tokens: int) -> list[int]:
        guess = guesser.guess(room_tokens)
        return guess if guesser.ends_reply or self._context.can_step_back else []

    def _read_prompt(
        self,
        generation: _Generation,
        tokens: list[int],
        guess: list[int],
        tenant: str | None,
        attempt_id: str | None,
    ) -> list[int]:
        """Returns as `_read` does."""
        instruction_tokens = self._vocabulary.count_instructions(generation.prompt.turns, tokens)
        generation.input_tokens = generation.cached_tokens = self._context.reuse(
            tokens, tenant=tenant, instruction_tokens=instruction_tokens, attempt_id=attempt_id
        )
        try:
            guess = self._read(generation, tokens[generation.cached_tokens :], guess)
        finally:
            generation.input_tokens = min(len(self._context.tokens), len(tokens))
        generation.first_token_s = time.monotonic()
        return guess

    def _read(self, generation: _Generation, tokens: list[int], guess: list[int]) -> list[int]:
        """Read `tokens`, and as much of `guess` as fits in their last batch; return that much."""
        guess = guess[: -len(tokens) % BATCH_TOKENS]
        known = tokens + guess
        for start in range(0, len(known), BATCH_TOKENS):
            generation.check_deadline()
            is_last = start + BATCH_TOKENS >= len(known)
            self._context.read(
                known[start : start + BATCH_TOKENS], scored_tokens=1 + len(guess) if is_last else 1
            )
        return guess

    def _write_reply(
        self,
        generation: _Generation,
        sampler: Sampler,
        guesser: Guesser,
        guess: list[int],
        max_output_tokens: int,
    ) -> bool:
        """Whether the reply came to its own end. The model has read `guess` already."""
        unread: list[int] = []
        while True:
            # After a closing brace there is no need to ask the model for its end token.
            if generation.prompt.expects_json(generation.reply) and sampler.satisfied():
                return True
            if not (room_tokens := max_output_tokens - generation.output_tokens):
                return False
            if unread:
                guess = self._guess(guesser, room_tokens)
                if guess and guesser.ends_reply:
                    for token in guess:
                        generation.write(self._vocabulary.piece(token))
                        sampler.accept(token)
                    unread += guess
                    continue
                guess, unread = self._read(generation, unread, guess), []
            logits = self._context.logits(back_tokens=len(guess))
            token = sampler.pick(logits)
            if self._vocabulary.is_end(token):
                generation.output_tokens += 1
                return True
            odds = partial(self._odds, sampler, guesser, logits, token)
            generation.write(self._vocabulary.piece(token), odds)
            sampler.accept(token)
            guesser.note(token)
            if guess and token == guess[0]:
                guess = guess[1:]
                continue
            if guess:
                self._context.step_back(len(guess))
            unread = [token]

    def _odds(
        self, sampler: Sampler, guesser: Guesser, logits: NDArray[np.float32], token: int
    ) -> dict[str, float]:
        # Doubt about how to split a text is no doubt about the answer.
        if guesser.is_certain():
            return {_spelling(self._vocabulary.piece(token)): 1.0}
        odds = sampler.odds(logits, token)
        return {_spelling(self._vocabulary.piece(each)): p for each, p in odds.items()}


def _spelling(piece: bytes) -> str:
    # Losslessly, so that tokens which are parts of characters stay apart.
    return piece.decode(errors="surrogateescape")
