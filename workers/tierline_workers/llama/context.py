"""A loaded model's attention cache, and the reuse of prompts that it has already read."""

import ctypes
from collections.abc import Container, Sequence
from dataclasses import replace

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tierline.base.errors import ConfigError
from tierline_workers.llama import native
from tierline_workers.llama.prefixes import Prefix, PrefixStore, Text

DEFAULT_CONTEXT_TOKENS = 8192
# A deadline is checked between batches, so a batch must not take long on a CPU.
BATCH_TOKENS = 256
_NO_TEXT = Text(np.empty(0, dtype=np.int32))


class Context:
    """Not thread-safe."""

    def __init__(self, model: native.Model, *, context_tokens: int | None, threads: int) -> None:
        # Held, since the context is freed with it.
        self._model = model
        name, trained_tokens = model.path.name, model.trained_tokens
        if model.embeds:
            raise ConfigError(
                f"{name} is an embedding model, and cannot write answers; "
                "set `engine: learned`, or set model to a chat model"
            )

        if context_tokens is None:
            context_tokens = min(trained_tokens, DEFAULT_CONTEXT_TOKENS)
        if not 0 < context_tokens <= trained_tokens:
            raise ConfigError(
                f"context_tokens is {context_tokens}, but {name} was trained on "
                f"{trained_tokens}; set it between 1 and {trained_tokens}"
            )
        self.size_tokens = context_tokens

        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(context_tokens, BATCH_TOKENS)
        params.n_batch = params.n_ubatch = BATCH_TOKENS
        if not llama_cpp.llama_supports_gpu_offload():
            # On a CPU, llama.cpp's flash attention is the slower for short batches.
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        fix = "lower context_tokens, or use a smaller model"
        self._handle = model.new_context(params, threads, fix=fix)
        memory = llama_cpp.llama_get_memory(self._handle)
        assert memory is not None
        self._memory = memory
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(model.vocabulary)
        self.can_step_back = not (
            llama_cpp.llama_model_is_recurrent(model.handle)
            or llama_cpp.llama_model_is_hybrid(model.handle)
        )
        self.tokens: list[int] = []
        self._prompt = _NO_TEXT
        """The latest. `tokens` belong to its tenant."""
        self._store = PrefixStore(budget_tokens=context_tokens)

    def forget(self, attempt_ids: Container[str | None]) -> set[str]:
        """Drops all that these attempts brought. Returns those of which something is left."""
        if self._prompt.attempt_id in attempt_ids:
            llama_cpp.llama_memory_clear(self._memory, True)
            self.tokens, self._prompt = [], _NO_TEXT
        left = self._store.forget(attempt_ids) | {self._prompt.attempt_id}
        return {attempt_id for attempt_id in left if attempt_id}

    def reuse(
        self,
        prompt: list[int],
        *,
        tenant: str | None = None,
        instruction_tokens: int = 0,
        attempt_id: str | None = None,
    ) -> int:
        """Leave in the cache the longest start of `prompt` known to `tenant`; return its length."""
        if not self.can_step_back:
            self._truncate(0)
            self._prompt = replace(_NO_TEXT, attempt_id=attempt_id)
            return 0
        # The last token is always read again, for its logits.
        wanted = Text(np.array(prompt[:-1], dtype=np.int32), tenant, instruction_tokens, attempt_id)
        live = replace(self._prompt, tokens=np.array(self.tokens, dtype=np.int32))
        shared = wanted.shared_with(live)
        # Found before saving, which may evict it.
        saved = self._store.find(wanted, held_tokens=shared)
        for length in self._store.lengths_to_save(live, staying_tokens=shared):
            self._truncate(length)
            if self.tokens:
                size_bytes = llama_cpp.llama_state_seq_get_size(self._handle, 0)
                self._store.add(live.start(length), size_bytes, self._copy_state)
        self._store.note(wanted)
        if saved:
            self._restore(saved)
            shared = wanted.shared_with(saved.text)
        self._truncate(shared)
        self._prompt = wanted
        return len(self.tokens)

    def read(self, tokens: Sequence[int], *, scored_tokens: int = 1) -> None:
        """Append at most BATCH_TOKENS, and score what may follow each of the last few."""
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        is_scored = (ctypes.c_int8 * len(tokens))()
        is_scored[-scored_tokens:] = [1] * scored_tokens
        batch = llama_cpp.llama_batch_get_one(array, len(array))
        batch.logits = is_scored
        if llama_cpp.llama_decode(self._handle, batch):
            self._truncate(0)
            raise RuntimeError(f"llama.cpp failed to decode: {native.take_error()}")
        self.tokens.extend(tokens)

    def step_back(self, count_tokens: int) -> None:
        """Forget the end of the latest `read`. Needs `can_step_back`."""
        length = len(self.tokens) - count_tokens
        if not llama_cpp.llama_memory_seq_rm(self._memory, 0, length, -1):
            self._truncate(0)
            raise RuntimeError("llama.cpp failed to forget guessed tokens")
        del self.tokens[length:]

    def logits(self, *, back_tokens: int = 0) -> NDArray[np.float32]:
        """The scores of the next token, or of an earlier one; valid until the next `read`."""
        pointer = llama_cpp.llama_get_logits_ith(self._handle, -1 - back_tokens)
        return np.ctypeslib.as_array(pointer, shape=(self._vocabulary_size,))

    def _truncate(self, length: int) -> None:
        # A sliding window may have lost the start.
        if not (
            length
            and llama_cpp.llama_memory_seq_rm(self._memory, 0, length, -1)
            and llama_cpp.llama_memory_seq_pos_min(self._memory, 0) == 0
        ):
            llama_cpp.llama_memory_clear(self._memory, False)
            length = 0
        del self.tokens[length:]

    def _copy_state(self, state: NDArray[np.uint8]) -> bool:
        return bool(llama_cpp.llama_state_seq_get_data(self._handle, _bytes(state), len(state), 0))

    def _restore(self, saved: Prefix) -> None:
        self._truncate(0)
        state = _bytes(saved.state)
        if llama_cpp.llama_state_seq_set_data(self._handle, state, len(state), 0):
            self.tokens = saved.text.tokens.tolist()


def _bytes(state: NDArray[np.uint8]) -> ctypes.Array[ctypes.c_uint8]:
    return (ctypes.c_uint8 * len(state)).from_buffer(state.data)
