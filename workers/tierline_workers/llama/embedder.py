"""Turns texts into unit vectors with a GGUF embedding model, in this process."""

import base64
import math
import time
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tierline.base.errors import ConfigError
from tierline.wire.model import EngineError, ModelAnswer, Timing, Usage
from tierline_workers.llama import TRAINED_TOKENS_KEY, native
from tierline_workers.llama.question import Outcome, Question

MAX_WINDOWS = 4
_MAX_WINDOW_TOKENS = 512
# llama.cpp scores every pair of tokens in a batch, even across texts, so small batches are faster.
_BATCH_TOKENS = 128
_BATCH_TEXTS = 16
# Twice what prose needs, so that a cut by characters still leaves the windows full.
_CHARACTERS_PER_TOKEN = 8
_POOLINGS = (
    llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    llama_cpp.LLAMA_POOLING_TYPE_CLS,
    llama_cpp.LLAMA_POOLING_TYPE_LAST,
)


@dataclass(eq=False)
class _Job:
    """One caller's texts, and its progress."""

    number: int
    texts: Sequence[str]
    timeout_s: float
    sums: NDArray[np.float32]
    input_tokens: int = 0
    busy_s: float = 0
    is_late: bool = False

    def outcome(self) -> Outcome:
        timing = Timing(inference_ms=self.busy_s * 1000)
        if self.is_late:
            message = f"the embedding model did not finish in {self.timeout_s:g} s"
            return EngineError("timeout", message, timing=timing)
        rows = _unit(self.sums).astype("<f2")
        return ModelAnswer(
            embeddings=[base64.b64encode(row.tobytes()).decode() for row in rows],
            usage=Usage(input_tokens=self.input_tokens, output_tokens=0),
            timing=timing,
        )


class _Window(NamedTuple):
    job: _Job
    row: int
    tokens: list[int]
    ends_job: bool


class Embedder:
    """Not thread-safe. Create it after forking, not before."""

    def __init__(self, path: Path, *, threads: int = 1, is_shared: bool = False) -> None:
        """Raises ConfigError."""
        model = self._model = native.Model(path, is_shared=is_shared)
        self.close = model.close
        if model.pooling not in _POOLINGS:
            raise ConfigError(
                f"{path.name} is not an embedding model, which the learned engine needs; "
                "set model to one, such as sentence-transformers/all-MiniLM-L6-v2"
            )
        self.dimensions = llama_cpp.llama_model_n_embd_out(model.handle)
        trained_tokens = int(model.metadata(TRAINED_TOKENS_KEY) or model.trained_tokens)
        self._window_tokens = min(trained_tokens, model.trained_tokens, _MAX_WINDOW_TOKENS)
        capacity_tokens = max(self._window_tokens, _BATCH_TOKENS)

        params = llama_cpp.llama_context_default_params()
        params.embeddings = params.kv_unified = True
        params.n_ctx = params.n_batch = params.n_ubatch = capacity_tokens
        params.n_seq_max = _BATCH_TEXTS
        self._handle = model.new_context(params, threads, fix="use a smaller model")
        self._batch = llama_cpp.llama_batch_init(capacity_tokens, 0, 1)
        model.resources.callback(llama_cpp.llama_batch_free, self._batch)
        # The tokens that the model expects before a text, and after it.
        bare, marked = model.tokenize("a"), model.tokenize("a", adds_marks=True)
        start = marked.index(bare[0])
        self._opening, self._closing = marked[:start], marked[start + len(bare) :]

    def forget(self, attempt_ids: Container[str | None]) -> set[str]:
        """It keeps no text."""
        return set()

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One row for each text."""
        [job] = self._work([self._job(0, texts, math.inf)])
        return _unit(job.sums)

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, Outcome]]:
        """Each question's place and outcome, when it is known. Each message is one text.

        A batch's time is divided by tokens, so the outcomes' times add up to the time worked.
        """
        jobs = []
        for number, question in enumerate(questions):
            texts = [message.get("content") or "" for message in question.request.messages]
            if all(isinstance(text, str) for text in texts):
                jobs.append(self._job(number, texts, question.timeout_s))
            else:
                yield number, EngineError("unsupported", "a learned tier reads plain text only")
        for job in self._work(jobs):
            yield job.number, job.outcome()

    def _job(self, number: int, texts: Sequence[str], timeout_s: float) -> _Job:
        return _Job(number, texts, timeout_s, np.zeros((len(texts), self.dimensions), np.float32))

    def _work(self, jobs: list[_Job]) -> Iterator[_Job]:
        """Each job, as soon as it is done or late."""
        self._model.check_open()
        yield from (job for job in jobs if not job.texts)
        started_s = resumed_s = time.monotonic()
        for batch in _batches(window for job in jobs for window in self._windows_of(job)):
            ended = []
            for window in batch:
                if not window.job.is_late and time.monotonic() - started_s >= window.job.timeout_s:
                    window.job.is_late = True
                    ended.append(window.job)
            if wanted := [window for window in batch if not window.job.is_late]:
                vectors = _unit(self._read([window.tokens for window in wanted]))
                token_s = (time.monotonic() - resumed_s) / sum(len(w.tokens) for w in wanted)
                for (job, row, tokens, ends_job), vector in zip(wanted, vectors, strict=True):
                    job.sums[row] += vector
                    job.input_tokens += len(tokens)
                    job.busy_s += token_s * len(tokens)
                    if ends_job:
                        ended.append(job)
            yield from ended
            resumed_s = time.monotonic()

    def _windows_of(self, job: _Job) -> Iterator[_Window]:
        for row, text in enumerate(job.texts):
            if job.is_late:
                return
            parts = self._windows(text)
            for tokens in parts:
                yield _Window(job, row, tokens, row == len(job.texts) - 1 and tokens is parts[-1])

    def _windows(self, text: str) -> list[list[int]]:
        """Evenly spaced from the text's start to its end, overlapping or with gaps."""
        room = self._window_tokens - len(self._opening) - len(self._closing)
        half = MAX_WINDOWS * room * _CHARACTERS_PER_TOKEN // 2
        if len(text) > 2 * half:
            text = f"{text[:half]} {text[-half:]}"
        tokens = self._model.tokenize(text.replace("\0", " "))
        count = min(math.ceil(len(tokens) / room), MAX_WINDOWS) or 1
        starts = np.linspace(0, max(len(tokens) - room, 0), count, dtype=int)
        windows = [self._opening + tokens[start : start + room] + self._closing for start in starts]
        # A model with no marks has nothing to read in an empty text.
        return windows if windows[0] else [self._model.tokenize(".")]

    def _read(self, windows: list[list[int]]) -> NDArray[np.float32]:
        batch, slot = self._batch, 0
        for sequence, tokens in enumerate(windows):
            for position, token in enumerate(tokens):
                batch.token[slot], batch.pos[slot] = token, position
                batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, sequence
                batch.logits[slot] = True
                slot += 1
        batch.n_tokens = slot
        # Only decoder models have one.
        if memory := llama_cpp.llama_get_memory(self._handle):
            llama_cpp.llama_memory_clear(memory, False)
        if llama_cpp.llama_decode(self._handle, batch):
            raise RuntimeError(f"llama.cpp failed to embed: {native.take_error()}")
        rows = (llama_cpp.llama_get_embeddings_seq(self._handle, n) for n in range(len(windows)))
        return np.stack([np.ctypeslib.as_array(row, shape=(self.dimensions,)) for row in rows])


def _batches(windows: Iterator[_Window]) -> Iterator[list[_Window]]:
    batch: list[_Window] = []
    for window in windows:
        size_tokens = sum(len(each.tokens) for each in [*batch, window])
        if batch and (size_tokens > _BATCH_TOKENS or len(batch) == _BATCH_TEXTS):
            yield batch
            batch = []
        batch.append(window)
    if batch:
        yield batch


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths: NDArray[np.float32] = np.linalg.norm(vectors, axis=1, keepdims=True)
    units: NDArray[np.float32] = vectors / lengths.clip(1e-12)
    return units
