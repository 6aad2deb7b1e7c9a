"""A loaded model's attention cache, and the reuse of prompts that it has already read."""

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tierline.errors import ConfigError
from tierline_workers.models import native

DEFAULT_CONTEXT_TOKENS = 8192
# A deadline is checked between batches, so a batch must not take long on a CPU.
BATCH_TOKENS = 256
_SAVED_BYTES = 256 * 2**20
# Every prompt opens with the template's few tokens; reading them again is as quick as a restore.
_WORTH_SAVING_TOKENS = 16


@dataclass(frozen=True, eq=False)
class _Saved:
    tokens: list[int]
    state: ctypes.Array[ctypes.c_uint8]


class Context:
    """Not thread-safe."""

    def __init__(self, path: Path, *, context_tokens: int | None, threads: int) -> None:
        model = native.load_model(path)
        self.model = model
        resources = ExitStack()
        resources.callback(llama_cpp.llama_model_free, model)
        # Not at exit: another thread may still be generating then.
        self._free = weakref.finalize(self, resources.close)
        self._free.atexit = False
        if native.is_embedding_model(model):
            raise ConfigError(
                f"{path.name} is an embedding model, and cannot write answers; "
                "set `engine: learned`, or set model to a chat model"
            )

        trained_tokens = llama_cpp.llama_model_n_ctx_train(model)
        if context_tokens is None:
            context_tokens = min(trained_tokens, DEFAULT_CONTEXT_TOKENS)
        if not 0 < context_tokens <= trained_tokens:
            raise ConfigError(
                f"context_tokens is {context_tokens}, but {path.name} was trained on "
                f"{trained_tokens}; set it between 1 and {trained_tokens}"
            )
        self.size_tokens = context_tokens

        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(context_tokens, BATCH_TOKENS)
        params.n_batch = params.n_ubatch = BATCH_TOKENS
        params.n_threads = params.n_threads_batch = threads
        handle = llama_cpp.llama_init_from_model(model, params)
        if not handle:
            raise ConfigError(
                f"llama.cpp cannot start {path.name} ({native.take_error()}); "
                "lower context_tokens, or use a smaller model"
            )
        self._handle = handle
        resources.callback(llama_cpp.llama_free, handle)
        self.tokens: list[int] = []
        self._saved: list[_Saved] = []

    def close(self) -> None:
        self._saved.clear()
        self._free()

    def reuse(self, prompt: list[int]) -> int:
        """Leave in the cache the longest known start of `prompt`, and return its length."""
        # The last token is always read again, for its logits.
        wanted = prompt[:-1]
        shared = _shared_length(self.tokens, wanted)
        best = max(self._saved, key=lambda s: _shared_length(s.tokens, wanted), default=None)
        if best and _shared_length(best.tokens, wanted) < shared + _WORTH_SAVING_TOKENS:
            best = None
        # Steps with different instructions take turns, so a prompt now dropped will be back.
        if best or not _continues(self.tokens, shared):
            self._save()
        if best:
            self._restore(best)
            shared = _shared_length(self.tokens, wanted)
            self._saved.remove(best)
            if not _continues(best.tokens, shared):
                self._saved.append(best)
        while sum(len(saved.state) for saved in self._saved) > _SAVED_BYTES:
            del self._saved[0]
        self._truncate(shared)
        return len(self.tokens)

    def read(self, tokens: Sequence[int]) -> None:
        """Append at most BATCH_TOKENS."""
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self._handle, llama_cpp.llama_batch_get_one(array, len(array))):
            self._truncate(0)
            raise RuntimeError(f"llama.cpp failed to decode: {native.take_error()}")
        self.tokens.extend(tokens)

    def logits(self, vocabulary_size: int) -> NDArray[np.float32]:
        """The scores of the next token; valid until the next `read`."""
        pointer = llama_cpp.llama_get_logits_ith(self._handle, -1)
        return np.ctypeslib.as_array(pointer, shape=(vocabulary_size,))

    def _truncate(self, length: int) -> None:
        memory = llama_cpp.llama_get_memory(self._handle)
        assert memory is not None
        # Recurrent models cannot step back, and a sliding window may have lost the start.
        if not (
            length
            and llama_cpp.llama_memory_seq_rm(memory, 0, length, -1)
            and llama_cpp.llama_memory_seq_pos_min(memory, 0) == 0
        ):
            llama_cpp.llama_memory_clear(memory, False)
            length = 0
        del self.tokens[length:]

    def _save(self) -> None:
        size_bytes = llama_cpp.llama_state_seq_get_size(self._handle, 0)
        if len(self.tokens) < _WORTH_SAVING_TOKENS or size_bytes > _SAVED_BYTES:
            return
        state = (ctypes.c_uint8 * size_bytes)()
        if llama_cpp.llama_state_seq_get_data(self._handle, state, size_bytes, 0):
            self._saved.append(_Saved(list(self.tokens), state))

    def _restore(self, saved: _Saved) -> None:
        self._truncate(0)
        if llama_cpp.llama_state_seq_set_data(self._handle, saved.state, len(saved.state), 0):
            self.tokens = list(saved.tokens)


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _continues(tokens: list[int], shared: int) -> bool:
    """Whether a prompt that shares this much of `tokens` can stand in for them."""
    return 2 * shared >= len(tokens)
