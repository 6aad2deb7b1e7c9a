"""Turns texts into unit vectors with a GGUF embedding model, in this process."""

import base64
import ctypes
import math
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tierline.errors import ConfigError
from tierline.steps.engine import EngineError, ModelAnswer, ModelRequest, Timing, Usage
from tierline_workers.models import native
from tierline_workers.models.convert_encoder import TRAINED_TOKENS_KEY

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

_Window = tuple[int, list[int]]
"""A text's position in the call, and some of its tokens."""


class Embedder:
    """Safe to share between threads, which take turns. Create it after forking, not before."""

    def __init__(self, path: Path, *, threads: int = 1) -> None:
        """Raises ConfigError."""
        resources = ExitStack()
        # Not at exit: another thread may still be embedding then.
        weakref.finalize(self, resources.close).atexit = False
        model = native.load_model(path)
        resources.callback(llama_cpp.llama_model_free, model)
        if not native.is_embedding_model(model):
            raise _not_for_embedding(path)
        self.dimensions = llama_cpp.llama_model_n_embd_out(model)
        self._window_tokens = min(
            int(native.metadata(model, TRAINED_TOKENS_KEY) or _MAX_WINDOW_TOKENS),
            llama_cpp.llama_model_n_ctx_train(model),
            _MAX_WINDOW_TOKENS,
        )
        capacity_tokens = max(self._window_tokens, _BATCH_TOKENS)

        params = llama_cpp.llama_context_default_params()
        params.embeddings = params.kv_unified = True
        params.n_ctx = params.n_batch = params.n_ubatch = capacity_tokens
        params.n_seq_max = _BATCH_TEXTS
        params.n_threads = params.n_threads_batch = threads
        handle = llama_cpp.llama_init_from_model(model, params)
        if not handle:
            raise ConfigError(
                f"llama.cpp cannot start {path.name} ({native.take_error()}); use a smaller model"
            )
        resources.callback(llama_cpp.llama_free, handle)
        vocabulary = llama_cpp.llama_model_get_vocab(model)
        if vocabulary is None or llama_cpp.llama_pooling_type(handle) not in _POOLINGS:
            raise _not_for_embedding(path)
        self._handle, self._vocabulary = handle, vocabulary
        self._batch = llama_cpp.llama_batch_init(capacity_tokens, 0, 1)
        resources.callback(llama_cpp.llama_batch_free, self._batch)
        self._opening, self._closing = self._marks()
        self._lock = threading.Lock()

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One row for each text."""
        return self._embed(texts, math.inf)[0]

    def answer(self, request: ModelRequest, *, timeout_s: float) -> ModelAnswer:
        """Each message's content is one text. Raises EngineError."""
        started_s = time.monotonic()
        texts = [message.get("content") or "" for message in request.messages]
        if not all(isinstance(text, str) for text in texts):
            raise EngineError("unsupported", "a learned tier reads plain text only")
        vectors, input_tokens = self._embed(texts, timeout_s)
        return ModelAnswer(
            embeddings=[base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f2")],
            usage=Usage(input_tokens=input_tokens, output_tokens=0),
            timing=Timing(inference_ms=(time.monotonic() - started_s) * 1000),
        )

    def _embed(self, texts: Sequence[str], timeout_s: float) -> tuple[NDArray[np.float32], int]:
        started_s = time.monotonic()
        sums = np.zeros((len(texts), self.dimensions), dtype=np.float32)
        input_tokens = 0
        windows = ((row, part) for row, text in enumerate(texts) for part in self._windows(text))
        with self._lock:
            for batch in _batches(windows):
                if (spent_s := time.monotonic() - started_s) >= timeout_s:
                    raise EngineError(
                        "timeout",
                        f"the embedding model did not finish in {timeout_s:g} s",
                        timing=Timing(inference_ms=spent_s * 1000),
                    )
                np.add.at(sums, [row for row, _ in batch], _unit(self._read(batch)))
                input_tokens += sum(len(tokens) for _, tokens in batch)
        return _unit(sums), input_tokens

    def _windows(self, text: str) -> list[list[int]]:
        """Evenly spaced from the text's start to its end, overlapping or with gaps."""
        room = self._window_tokens - len(self._opening) - len(self._closing)
        half = MAX_WINDOWS * room * _CHARACTERS_PER_TOKEN // 2
        if len(text) > 2 * half:
            text = f"{text[:half]} {text[-half:]}"
        tokens = self._tokenize(text.replace("\0", " "), with_marks=False)
        count = min(math.ceil(len(tokens) / room), MAX_WINDOWS) or 1
        starts = np.linspace(0, max(len(tokens) - room, 0), count, dtype=int)
        windows = [self._opening + tokens[start : start + room] + self._closing for start in starts]
        # A model with no marks has nothing to read in an empty text.
        return windows if windows[0] else [self._tokenize(".", with_marks=False)]

    def _marks(self) -> tuple[list[int], list[int]]:
        """The tokens that the model expects before a text, and after it."""
        bare, marked = (self._tokenize("a", with_marks=marks) for marks in (False, True))
        start = marked.index(bare[0])
        return marked[:start], marked[start + len(bare) :]

    def _tokenize(self, text: str, *, with_marks: bool) -> list[int]:
        """The spelling of a control token stays text."""
        data = text.encode(errors="replace")
        tokens = (llama_cpp.llama_token * (len(data) + 4))()
        while (
            count := llama_cpp.llama_tokenize(
                self._vocabulary, data, len(data), tokens, len(tokens), with_marks, False
            )
        ) < 0:
            tokens = (llama_cpp.llama_token * -count)()
        return list(tokens[:count])

    def _read(self, windows: list[_Window]) -> NDArray[np.float32]:
        batch, slot = self._batch, 0
        for sequence, (_, tokens) in enumerate(windows):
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
        size_bytes = self.dimensions * ctypes.sizeof(ctypes.c_float)
        data = b"".join(
            ctypes.string_at(llama_cpp.llama_get_embeddings_seq(self._handle, sequence), size_bytes)
            for sequence in range(len(windows))
        )
        return np.frombuffer(data, dtype=np.float32).reshape(len(windows), -1)


def _batches(windows: Iterator[_Window]) -> Iterator[list[_Window]]:
    batch: list[_Window] = []
    for window in windows:
        size_tokens = sum(len(tokens) for _, tokens in [*batch, window])
        if batch and (size_tokens > _BATCH_TOKENS or len(batch) == _BATCH_TEXTS):
            yield batch
            batch = []
        batch.append(window)
    if batch:
        yield batch


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths: NDArray[np.float32] = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / lengths.clip(1e-12)


def _not_for_embedding(path: Path) -> ConfigError:
    return ConfigError(
        f"{path.name} is not an embedding model, which the learned engine needs; "
        "set model to one, such as sentence-transformers/all-MiniLM-L6-v2"
    )
