"""Starts the llama.cpp library with its log kept off the terminal, and loads models."""

import ctypes
import os
from collections import deque
from pathlib import Path

import llama_cpp

from tierline.base.errors import ConfigError

TRAINED_TOKENS_KEY = "tierline.trained_tokens"
_LEVEL_ERROR = 4
_errors: deque[str] = deque(maxlen=8)
_shares_weights = False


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


def share_weights(is_wanted: bool) -> None:
    """Whether later loads keep every weight in the mapped file, which processes share.

    Otherwise llama.cpp copies some quantisations into private memory, laid out for quicker prefill.
    """
    global _shares_weights
    _shares_weights = is_wanted


def load_model(path: Path) -> llama_cpp.llama_model_p:
    """The caller frees it. Raises ConfigError."""
    start()
    params = llama_cpp.llama_model_default_params()
    params.use_extra_bufts = not _shares_weights
    model: llama_cpp.llama_model_p | None
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise ConfigError(
            f"llama.cpp cannot load {path} ({take_error()}); "
            "fetch the file again, or upgrade llama-cpp-python"
        )
    return model


def metadata(model: llama_cpp.llama_model_p, key: str) -> str | None:
    """A short value from the file's header."""
    value = ctypes.create_string_buffer(128)
    size = llama_cpp.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return None if size < 0 else value.value.decode(errors="replace")


def tokenize(
    vocabulary: llama_cpp.llama_vocab_p, text: str, *, adds_marks: bool, reads_controls: bool
) -> list[int]:
    """Marks are what the model expects around a text. A control token is read from its spelling."""
    data = text.encode(errors="replace")
    tokens = (llama_cpp.llama_token * (len(data) + 4))()
    while (
        count := llama_cpp.llama_tokenize(
            vocabulary, data, len(data), tokens, len(tokens), adds_marks, reads_controls
        )
    ) < 0:
        tokens = (llama_cpp.llama_token * -count)()
    return list(tokens[:count])


def holds_embedding_model(path: Path) -> bool:
    """Raises ConfigError."""
    model = load_model(path)
    try:
        return is_embedding_model(model)
    finally:
        llama_cpp.llama_model_free(model)


def is_embedding_model(model: llama_cpp.llama_model_p) -> bool:
    architecture = metadata(model, "general.architecture")
    return metadata(model, f"{architecture}.pooling_type") not in (None, "0")
