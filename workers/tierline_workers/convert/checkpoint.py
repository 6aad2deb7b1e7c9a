"""Reads a folder in the Transformers layout, and refuses what would not convert exactly."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

from tierline.base.errors import ConfigError, one_line

Shape = tuple[int, ...]

# numpy has no bfloat16, so those weights travel as their bits.
_DTYPES = {
    "BF16": ("<u2", gguf.GGMLQuantizationType.BF16),
    "F16": ("<f2", gguf.GGMLQuantizationType.F16),
    "F32": ("<f4", gguf.GGMLQuantizationType.F32),
}


class Tensor(NamedTuple):
    data: NDArray[Any]
    kind: gguf.GGMLQuantizationType


class Checkpoint(ABC):
    """Made from its config.json alone, so that a model is refused before more is downloaded."""

    family: str
    precision: str
    description_files: tuple[str, ...]
    """What `read_description` needs."""
    required_settings: tuple[str, ...] = (
        "hidden_size",
        "intermediate_size",
        "max_position_embeddings",
        "num_attention_heads",
        "num_hidden_layers",
        "vocab_size",
    )
    plain_settings: dict[str, Any]
    """Any other value changes the arithmetic in a way that the converter does not carry over."""
    unused_tensors: tuple[str, ...]

    def __init__(self, folder: Path, name: str, config: dict[str, Any]) -> None:
        self.folder, self.name, self.config = folder, name, config
        for key, value in self.plain_settings.items():
            if config.get(key) not in (None, value):
                raise self.refusal(f"its config.json sets {key}, which is not supported")
        for key in self.required_settings:
            if key not in config:
                raise self.refusal(f"its config.json has no {key}")

    @abstractmethod
    def read_description(self) -> None:
        """Reads and checks all else but the weights."""

    @abstractmethod
    def add_settings(self, writer: gguf.GGUFWriter) -> None: ...

    @abstractmethod
    def add_vocabulary(self, writer: gguf.GGUFWriter) -> None: ...

    @abstractmethod
    def layout(self) -> Iterator[tuple[str, str, Shape]]:
        """Each tensor's name in the checkpoint, its name in GGUF, and its shape."""

    def data_of(self, name: str, tensor: Tensor) -> NDArray[Any]:
        return tensor.data

    def write(self, writer: gguf.GGUFWriter) -> None:
        """The header identifies a tier's weights, so its keys and their order must stay."""
        writer.add_name(Path(self.name).name)
        self.add_settings(writer)
        self.add_vocabulary(writer)
        found, tensors = self.map_tensors(), {}
        for source, target, shape in self.layout():
            tensor = found.pop(source, None)
            if tensor is None or tensor.data.shape != shape:
                raise self.refusal(f"it has no tensor {source} of shape {shape}")
            # llama.cpp applies norms, biases and what it adds to embeddings only in float32.
            if len(shape) == 1 or target.startswith(("position_embd", "token_types")):
                exact = gguf.dequantize(tensor.data.view(np.uint8), tensor.kind)
                tensor = Tensor(exact, gguf.GGMLQuantizationType.F32)
            data, kind = tensors[target] = tensor
            writer.add_tensor_info(target, shape, data.dtype, data.nbytes, raw_dtype=kind)
        if found:
            raise self.refusal(f"its tensor {min(found)} is not part of a plain {self.family}")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            writer.write_tensor_data(self.data_of(name, tensor))

    def map_tensors(self) -> dict[str, Tensor]:
        """Memory-mapped, so that a model larger than memory converts."""
        tensors = {}
        for file in self.weight_files():
            # One map for a file: gguf's own holds a descriptor open for each tensor.
            content = np.memmap(file, dtype=np.uint8, mode="r")
            for name, entry in SafetensorsLocal(file).tensors.items():
                if name.endswith(self.unused_tensors):
                    continue
                if entry.dtype not in _DTYPES:
                    raise self.refusal(f"its tensor {name} is of type {entry.dtype}")
                dtype, kind = _DTYPES[entry.dtype]
                data = content[entry.data_range.offset :][: entry.data_range.size]
                tensors[name] = Tensor(data.view(dtype).reshape(entry.shape), kind)
        return tensors

    def weight_files(self) -> list[Path]:
        names = ["model.safetensors"]
        if (self.folder / (index := "model.safetensors.index.json")).exists():
            names = sorted(set(self.read_json(index).get("weight_map", {}).values()))
        for name in names:
            if not (self.folder / name).is_file():
                raise self.refusal(f"it has no {name}")
        return [self.folder / name for name in names]

    def read_json(self, file: str) -> dict[str, Any]:
        return read_json(self.folder, file, self.name)

    def refusal(self, reason: str) -> ConfigError:
        return refusal(self.name, reason)


def refusal(name: str, reason: str) -> ConfigError:
    return ConfigError(
        f"cannot convert {name}: {reason}; set model to a GGUF build of it "
        "(a .gguf path or owner/repo/file.gguf)"
    )


def read_json(folder: Path, file: str, name: str) -> dict[str, Any]:
    try:
        content = json.loads((folder / file).read_bytes())
    except FileNotFoundError:
        raise refusal(name, f"it has no {file}") from None
    except ValueError as error:
        raise refusal(name, f"its {file} is not JSON ({one_line(error)})") from error
    if not isinstance(content, dict):
        raise refusal(name, f"its {file} is not a JSON object")
    return content
