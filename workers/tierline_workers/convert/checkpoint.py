"""Reads a folder in the Transformers layout, and refuses what would not convert exactly."""

import json
from pathlib import Path
from typing import Any

from tierline.base.errors import ConfigError, one_line

DESCRIPTION_FILES = [
    "chat_template.jinja",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
]

_REQUIRED_SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "rms_norm_eps",
    "vocab_size",
)
# Any other value changes the arithmetic in a way that the converter does not carry over.
_PLAIN_LLAMA: dict[str, Any] = {
    "attention_bias": False,
    "hidden_act": "silu",
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "rope_interleaved": False,
    "rope_scaling": None,
    "sliding_window": None,
}
_PLAIN_BPE_UNSET = (
    "byte_fallback",
    "continuing_subword_prefix",
    "dropout",
    "end_of_word_suffix",
    "ignore_merges",
)


def refusal(name: str, reason: str) -> ConfigError:
    return ConfigError(
        f"cannot convert {name}: {reason}; set model to a GGUF build of it "
        "(a .gguf path or owner/repo/file.gguf)"
    )


def check_settings(
    config: dict[str, Any], name: str, *, plain: dict[str, Any], required: tuple[str, ...]
) -> None:
    for key, value in plain.items():
        if config.get(key) not in (None, value):
            raise refusal(name, f"its config.json sets {key}, which is not supported")
    for key in required:
        if key not in config:
            raise refusal(name, f"its config.json has no {key}")


def read_config(folder: Path, name: str) -> dict[str, Any]:
    config = read_json(folder / "config.json", name)
    architectures = config.get("architectures") or [config.get("model_type")]
    if architectures != ["LlamaForCausalLM"]:
        raise refusal(
            name, f"its architecture is {architectures[0]}, not LlamaForCausalLM or BertModel"
        )
    check_settings(config, name, plain=_PLAIN_LLAMA, required=_REQUIRED_SETTINGS)
    # Transformers 5 moved the rotary settings under one key.
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type", "default") != "default" or rope.keys() - {"rope_type", "rope_theta"}:
        raise refusal(name, "its config.json sets rope scaling, which is not supported")
    return {"rope_theta": 10_000.0} | config | rope


class Checkpoint:
    """A Llama model with a byte-level BPE tokenizer and a chat template."""

    precision = "Q8_0"

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.config = read_config(folder, name)
        self.tokenizer = read_json(folder / "tokenizer.json", name)
        self.tokenizer_config = read_json(folder / "tokenizer_config.json", name)
        self.pre_tokenizer = self._pre_tokenizer()
        self.chat_template = self._chat_template()

    def weight_files(self) -> list[Path]:
        names = ["model.safetensors"]
        if (index := self.folder / "model.safetensors.index.json").exists():
            names = sorted(set(read_json(index, self.name).get("weight_map", {}).values()))
        for name in names:
            if not (self.folder / name).is_file():
                raise refusal(self.name, f"it has no {name}")
        return [self.folder / name for name in names]

    def _pre_tokenizer(self) -> str:
        """llama.cpp's name for the rule that splits text before merging."""
        model = self.tokenizer.get("model") or {}
        first = self.tokenizer.get("pre_tokenizer") or {}
        *before, last = first.get("pretokenizers") or [first]
        if (
            model.get("type") == "BPE"
            and not any(model.get(key) for key in _PLAIN_BPE_UNSET)
            and not self.tokenizer.get("normalizer")
            and last.get("type") == "ByteLevel"
            and last.get("use_regex", True)
            and not last.get("add_prefix_space")
            and not any(
                token.get("lstrip") or token.get("rstrip") or token.get("single_word")
                for token in self.tokenizer.get("added_tokens", [])
            )
        ):
            if not before:
                return "gpt-2"
            if before == [{"type": "Digits", "individual_digits": True}]:
                return "smollm"
        raise refusal(self.name, "its tokenizer is not a byte-level BPE like GPT-2's or SmolLM's")

    def _chat_template(self) -> str:
        if (file := self.folder / "chat_template.jinja").exists():
            return file.read_text(encoding="utf-8")
        template = self.tokenizer_config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not isinstance(template, str):
            raise ConfigError(
                f"{self.name} has no chat template; set model to its instruction-tuned variant"
            )
        return template


def read_json(path: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise refusal(name, f"it has no {path.name}") from None
    except ValueError as error:
        raise refusal(name, f"its {path.name} is not JSON ({one_line(error)})") from error
    if not isinstance(content, dict):
        raise refusal(name, f"its {path.name} is not a JSON object")
    return content
