"""Writes a safetensors checkpoint as a GGUF file."""

import ctypes
import errno
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import gguf

from tierline.base.errors import ConfigError, one_line
from tierline_workers.convert.bert import BertCheckpoint
from tierline_workers.convert.checkpoint import Checkpoint, read_json, refusal
from tierline_workers.convert.llama import LlamaCheckpoint

FAMILIES: dict[str, type[Checkpoint]] = {
    "LlamaForCausalLM": LlamaCheckpoint,
    "BertModel": BertCheckpoint,
}
# The unquantised copy, plus a file of a little over half its size.
_SCRATCH_BYTES_PER_WEIGHT_BYTE = 1.6


def open_checkpoint(
    folder: Path, name: str, fetch: Callable[[Path, Sequence[str]], None] = lambda *_: None
) -> Checkpoint:
    """Fetches small files first, so that a model is refused before its weights are downloaded."""
    config = read_json(folder, "config.json", name)
    architectures = config.get("architectures") or [config.get("model_type")]
    family = next((FAMILIES[each] for each in FAMILIES if architectures == [each]), None)
    if family is None:
        raise refusal(name, f"its architecture is {architectures[0]}, not {' or '.join(FAMILIES)}")
    checkpoint = family(folder, name, config)
    fetch(folder, checkpoint.description_files)
    checkpoint.read_description()
    fetch(folder, ["model*.safetensors"])
    return checkpoint


def convert(checkpoint: Checkpoint, scratch: Path) -> Path:
    """The converted file, inside `scratch`. Raises ConfigError or OSError."""
    # Only now, since most callers of this module never need llama.cpp.
    import llama_cpp

    from tierline_workers.llama import native

    weight_bytes = sum(file.stat().st_size for file in checkpoint.weight_files())
    needed_bytes = weight_bytes * _SCRATCH_BYTES_PER_WEIGHT_BYTE
    if shutil.disk_usage(scratch).free < needed_bytes:
        raise OSError(errno.ENOSPC, f"converting needs {needed_bytes / 1e6:,.0f} MB in {scratch}")
    exact, quantised = scratch / "exact.gguf", scratch / "quantised.gguf"
    try:
        with closing(gguf.GGUFWriter(exact, checkpoint.family.lower())) as writer:
            checkpoint.write(writer)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ConfigError(
            f"the files of {checkpoint.name} are damaged ({one_line(error)}); fetch them again"
        ) from error

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{checkpoint.precision}")
    native.start()
    if llama_cpp.llama_model_quantize(
        os.fsencode(exact), os.fsencode(quantised), ctypes.pointer(params)
    ):
        raise ConfigError(
            f"cannot quantise {checkpoint.name} ({native.take_error()}); "
            "check the free disk space, or set model to a GGUF build of it"
        )
    return quantised
