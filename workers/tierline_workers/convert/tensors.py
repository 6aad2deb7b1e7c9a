"""Reads tensors from safetensors files, and lists them in a GGUF file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tierline_workers.convert.checkpoint import refusal

# numpy has no bfloat16, so those weights travel as their bits.
_DTYPES = {
    "BF16": ("<u2", gguf.GGMLQuantizationType.BF16),
    "F16": ("<f2", gguf.GGMLQuantizationType.F16),
    "F32": ("<f4", gguf.GGMLQuantizationType.F32),
}


@dataclass(frozen=True)
class Tensor:
    data: NDArray[Any]
    kind: gguf.GGMLQuantizationType


def map_tensors(files: list[Path], model: str, *, skip: tuple[str, ...]) -> dict[str, Tensor]:
    """Memory-mapped, so that a model larger than memory converts."""
    tensors = {}
    for file in files:
        content = np.memmap(file, dtype=np.uint8, mode="r")
        data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        if data_start > len(content):
            raise ValueError(f"{file.name} is not a safetensors file")
        for name, entry in json.loads(content[8:data_start].tobytes()).items():
            if name == "__metadata__" or name.endswith(skip):
                continue
            if entry["dtype"] not in _DTYPES:
                raise refusal(model, f"its tensor {name} is of type {entry['dtype']}")
            dtype, kind = _DTYPES[entry["dtype"]]
            start, end = (data_start + offset for offset in entry["data_offsets"])
            tensors[name] = Tensor(content[start:end].view(dtype).reshape(entry["shape"]), kind)
    return tensors


def as_float32(tensor: Tensor) -> Tensor:
    """llama.cpp applies norms and biases only in float32."""
    data = gguf.dequantize(tensor.data.view(np.uint8), tensor.kind)
    return Tensor(data, gguf.GGMLQuantizationType.F32)


def write_header(writer: gguf.GGUFWriter, tensors: dict[str, Tensor]) -> None:
    """The tensors' data must follow, in the same order."""
    for name, tensor in tensors.items():
        data = tensor.data
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, raw_dtype=tensor.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
