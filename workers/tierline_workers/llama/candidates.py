"""Tokens and their scores, laid out as llama.cpp's samplers take them."""

import ctypes
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierline_workers.llama.token_tree import Tokens

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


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
