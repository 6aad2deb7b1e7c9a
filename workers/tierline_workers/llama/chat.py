"""Answers model requests with a GGUF model, in this process."""

import codecs
import threading
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierline.wire.confidence import ConfidenceMeter
from tierline.wire.model import EngineError, ModelAnswer, Timing, Usage
from tierline_workers.llama import native
from tierline_workers.llama.context import BATCH_TOKENS, Context
from tierline_workers.llama.params import SamplingParams, parse_params
from tierline_workers.llama.prompt import Prompt, build_prompt
from tierline_workers.llama.question import Outcome, Question
from tierline_workers.llama.sampler import Sampler
from tierline_workers.llama.speculation import Guesser, Splits
from tierline_workers.llama.vocabulary import Vocabulary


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
        self._model = native.Model(path, is_shared=is_shared)
        self._context = Context(self._model, context_tokens=context_tokens, threads=threads)
        self._vocabulary = Vocabulary(self._model)
        self._splits = Splits()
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
                yield place, self.generate(question)
            except EngineError as error:
                yield place, error

    def generate(self, question: Question) -> ModelAnswer:
        """Raises EngineError. Of another tenant's prompt, only whole instructions are reused."""
        request = question.request
        known = {k: v for k, v in request.params.items() if k in SamplingParams.model_fields}
        sampling = parse_params(known | self._params)
        with self._lock:
            self._model.check_open()
            started_s = time.monotonic()
            prompt = build_prompt(request)
            tokens = self._vocabulary.encode_chat(prompt.turns)
            self._check_fit(len(tokens), request.max_output_tokens)
            instructions = tuple(turn for turn in prompt.turns if turn.role == "system")
            step = (request.tenant, instructions, prompt.grammar)
            with closing(Sampler(self._vocabulary, sampling, prompt.grammar)) as sampler:
                grammar = sampler.grammar if self._skips_forced else None
                guesser = Guesser(self._vocabulary, grammar, self._splits, step)
                generation = _Generation(
                    question, prompt, self._context, self._vocabulary, sampler, guesser, started_s
                )
                return generation.run(tokens)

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


@dataclass
class _Generation:
    """One request's progress. Its times are on the monotonic clock."""

    question: Question
    prompt: Prompt
    context: Context
    vocabulary: Vocabulary
    sampler: Sampler
    guesser: Guesser
    started_s: float
    first_token_s: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reply: str = ""

    def __post_init__(self) -> None:
        self._request = self.question.request
        self._meter = None
        if self._request.wants_confidence:
            self._meter = ConfidenceMeter(expects_json=self.prompt.has_schema)
        # A token may end inside a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def run(self, tokens: list[int]) -> ModelAnswer:
        guess = self._guess()
        self.prompt_tokens = len(tokens)
        self.cached_tokens = self.context.reuse(
            tokens,
            tenant=self._request.tenant,
            instruction_tokens=self.vocabulary.count_instructions(self.prompt.turns, tokens),
            attempt_id=self.question.attempt_id,
        )
        guess = self._read(tokens[self.cached_tokens :], [] if self.guesser.ends_reply else guess)
        self.first_token_s = time.monotonic()
        return self._answer(finished=self._write_reply(guess))

    def _guess(self) -> list[int]:
        guess = self.guesser.guess(self._request.max_output_tokens - self.output_tokens)
        return guess if self.guesser.ends_reply or self.context.can_step_back else []

    def _read(self, tokens: list[int], guess: list[int]) -> list[int]:
        """Read `tokens`, and as much of `guess` as fits in their last batch; return that much."""
        guess = guess[: -len(tokens) % BATCH_TOKENS]
        known = tokens + guess
        for start in range(0, len(known), BATCH_TOKENS):
            if time.monotonic() - self.started_s >= self.question.timeout_s:
                message = f"the local model did not finish in {self.question.timeout_s:g} s"
                raise EngineError("timeout", message, partial=self._answer(finished=False))
            is_last = start + BATCH_TOKENS >= len(known)
            self.context.read(
                known[start : start + BATCH_TOKENS], scored_tokens=1 + len(guess) if is_last else 1
            )
        return guess

    def _write_reply(self, guess: list[int]) -> bool:
        """Whether the reply came to its own end. The model has read `guess` already."""
        unread: list[int] = []
        # After a closing brace there is no need to ask the model for its end token.
        while not (self.prompt.expects_json(self.reply) and self.sampler.satisfied()):
            if self.output_tokens == self._request.max_output_tokens:
                return False
            if unread:
                guess = self._guess()
                if guess and self.guesser.ends_reply:
                    for token in guess:
                        self._write(token, logits=None)
                    unread += guess
                    continue
                guess, unread = self._read(unread, guess), []
            logits = self.context.logits(back_tokens=len(guess))
            token = self.sampler.pick(logits)
            if self.vocabulary.is_end(token):
                self.output_tokens += 1
                break
            self._write(token, logits)
            self.guesser.note(token)
            if guess and token == guess[0]:
                guess = guess[1:]
                continue
            if guess:
                self.context.step_back(len(guess))
            unread = [token]
        return True

    def _write(self, token: int, logits: NDArray[np.float32] | None) -> None:
        """Add a token to the reply. One without `logits` was forced."""
        self.output_tokens += 1
        shown = len(self.prompt.text(self.reply))
        self.reply += self._decoder.decode(self.vocabulary.piece(token))
        if self._meter:
            self._meter.expects_json = self.prompt.expects_json(self.reply)
            self._meter.add(self._spelling(token), partial(self._odds, token, logits))
        if self.question.on_text and (fresh := self.prompt.text(self.reply)[shown:]):
            self.question.on_text(fresh)
        self.sampler.accept(token)

    def _odds(self, token: int, logits: NDArray[np.float32] | None) -> dict[str, float]:
        # Doubt about how to split a text is no doubt about the answer.
        if logits is None or self.guesser.is_certain():
            return {self._spelling(token): 1.0}
        return {self._spelling(each): p for each, p in self.sampler.odds(logits, token).items()}

    def _spelling(self, token: int) -> str:
        # Losslessly, so that tokens which are parts of characters stay apart.
        return self.vocabulary.piece(token).decode(errors="surrogateescape")

    def _answer(self, *, finished: bool) -> ModelAnswer:
        calls = self.prompt.tool_calls(self.reply) if finished else []
        return ModelAnswer(
            text=self.prompt.text(self.reply),
            tool_calls=calls,
            finish_reason="tool_calls" if calls else "stop" if finished else "length",
            confidence=self._meter.confidence if self._meter else None,
            usage=Usage(
                input_tokens=min(len(self.context.tokens), self.prompt_tokens),
                cached_input_tokens=self.cached_tokens,
                output_tokens=self.output_tokens,
            ),
            timing=Timing(
                inference_ms=(time.monotonic() - self.started_s) * 1000,
                first_token_ms=self.first_token_s and (self.first_token_s - self.started_s) * 1000,
            ),
        )
