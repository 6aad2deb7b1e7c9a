"""llama.cpp's C interface: its log kept off the terminal, loaded models, and samplers.

llama-cpp-python's own wrappers of it are private, and their errors leave out llama.cpp's reason.
"""

import ctypes
import os
import weakref
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierline.base.errors import ConfigError
from tierline_workers.llama.token_tree import Tokens

_LEVEL_ERROR = 4
_errors: deque[str] = deque(maxlen=8)
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def _keep_errors(level: int, text: bytes, _user_data: object) -> None:
    if level == _LEVEL_ERROR:
        _errors.append(" ".join(text.decode(errors="replace").split()))


# Held here because llama.cpp keeps only a pointer to it.
_log_callback = llama_cpp.llama_log_callback(_keep_errors)


def start() -> None:
    """Call before each load or conversion; it also forgets earlier errors."""
    llama_cpp.llama_log_set(_log_callback, None)
    llama_cpp.llama_backend_init()
    _errors.clear()


def take_error() -> str:
    """The first error logged since the last look, which is the cause of those that follow."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause


class Model:
    """A GGUF file in memory. It is freed, with its context, on `close` or once it is unused."""

    def __init__(self, path: Path, *, is_shared: bool = False) -> None:
        """Raises ConfigError.

        `is_shared` keeps every weight in the mapped file, which processes share. Otherwise
        llama.cpp copies some quantisations into private memory, laid out for quicker prefill.
        """
        start()
        params = llama_cpp.llama_model_default_params()
        params.use_extra_bufts = not is_shared
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            raise ConfigError(
                f"llama.cpp cannot load {path} ({take_error()}); "
                "fetch the file again, or upgrade llama-cpp-python"
            )
        self.path, self.handle = path, handle
        self.resources = ExitStack()
        self.resources.callback(llama_cpp.llama_model_free, handle)
        self.close = weakref.finalize(self, self.resources.close)
        # Not at exit: another thread may still be using it then.
        self.close.atexit = False
        vocabulary = llama_cpp.llama_model_get_vocab(handle)
        assert vocabulary is not None
        self.vocabulary = vocabulary
        self.trained_tokens: int = llama_cpp.llama_model_n_ctx_train(handle)
        pooling = self.metadata(f"{self.metadata('general.architecture')}.pooling_type")
        self.pooling = int(pooling or llama_cpp.LLAMA_POOLING_TYPE_NONE)
        self.embeds = self.pooling != llama_cpp.LLAMA_POOLING_TYPE_NONE

    def check_open(self) -> None:
        if not self.close.alive:
            raise RuntimeError("the model was closed; load it again")

    def metadata(self, key: str) -> str | None:
        """A short value from the file's header."""
        value = ctypes.create_string_buffer(128)
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), value, len(value))
        return None if size < 0 else value.value.decode(errors="replace")

    def new_context(
        self, params: llama_cpp.llama_context_params, threads: int, *, fix: str
    ) -> llama_cpp.llama_context_p:
        """Raises ConfigError, which ends with `fix`."""
        params.n_threads = params.n_threads_batch = threads
        context: llama_cpp.llama_context_p | None
        context = llama_cpp.llama_init_from_model(self.handle, params)
        if not context:
            raise ConfigError(f"llama.cpp cannot start {self.path.name} ({take_error()}); {fix}")
        self.resources.callback(llama_cpp.llama_free, context)
        return context

    def tokenize(
        self, text: str, *, adds_marks: bool = False, reads_controls: bool = False
    ) -> list[int]:
        """Marks are what the model expects around a text. Controls are read from their spelling."""
        data = text.encode(errors="replace")
        tokens = (llama_cpp.llama_token * (len(data) + 4))()
        while (
            count := llama_cpp.llama_tokenize(
                self.vocabulary, data, len(data), tokens, len(tokens), adds_marks, reads_controls
            )
        ) < 0:
            tokens = (llama_cpp.llama_token * -count)()
        return list(tokens[:count])


def apply_sampler(sampler: Any, tokens: Tokens, logits: ArrayLike) -> tuple[NDArray[Any], int]:
    """The candidates as the sampler leaves them, and the index of its choice, or -1."""
    candidates = np.zeros(len(tokens), dtype=_CANDIDATE)
    candidates["id"] = tokens
    candidates["logit"] = logits
    array = llama_cpp.llama_token_data_array(
        data=candidates.ctypes.data_as(llama_cpp.llama_token_data_p),
        size=len(candidates),
        selected=-1,
        sorted=False,
    )
    llama_cpp.llama_sampler_apply(sampler, ctypes.pointer(array))
    return candidates, int(array.selected)
