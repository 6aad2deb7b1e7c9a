"""Reads a sentence-transformers folder, and refuses what would not convert exactly."""

from pathlib import Path
from typing import Any

from tierline_workers.convert.checkpoint import Checkpoint, check_settings, read_json, refusal

DESCRIPTION_FILES = [
    "1_Pooling/config.json",
    "modules.json",
    "sentence_bert_config.json",
    "tokenizer.json",
]

_REQUIRED_SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "layer_norm_eps",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "type_vocab_size",
    "vocab_size",
)
_PLAIN_BERT: dict[str, Any] = {
    "hidden_act": "gelu",
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "quantization_config": None,
}
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls"}


def is_encoder(folder: Path, name: str) -> bool:
    return read_json(folder / "config.json", name).get("architectures") == ["BertModel"]


def open_checkpoint(folder: Path, name: str) -> "Checkpoint | EncoderCheckpoint":
    return (EncoderCheckpoint if is_encoder(folder, name) else Checkpoint)(folder, name)


def read_config(folder: Path, name: str) -> dict[str, Any]:
    config = read_json(folder / "config.json", name)
    check_settings(config, name, plain=_PLAIN_BERT, required=_REQUIRED_SETTINGS)
    return config


class EncoderCheckpoint:
    """A BERT model with an uncased WordPiece tokenizer, and mean or first-token pooling."""

    # These models are small, and reading a whole text at once is faster in F16 than in Q8_0.
    precision = "F16"

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.config = read_config(folder, name)
        self.tokenizer = read_json(folder / "tokenizer.json", name)
        self._require_word_pieces()
        self.pooling = self._pooling()
        # Often fewer than it has positions for, and longer texts embed worse.
        self.trained_tokens = self.config["max_position_embeddings"]
        if (file := folder / "sentence_bert_config.json").exists():
            self.trained_tokens = read_json(file, name).get("max_seq_length") or self.trained_tokens

    def weight_files(self) -> list[Path]:
        if not (file := self.folder / "model.safetensors").is_file():
            raise refusal(self.name, f"it has no {file.name}")
        return [file]

    def _require_word_pieces(self) -> None:
        model = self.tokenizer.get("model") or {}
        normalizer = self.tokenizer.get("normalizer") or {}
        if not (
            model.get("type") == "WordPiece"
            and model.get("continuing_subword_prefix") == "##"
            and normalizer.get("type") == "BertNormalizer"
            and normalizer.get("lowercase")
            and normalizer.get("strip_accents") is not False
        ):
            raise refusal(self.name, "its tokenizer is not an uncased WordPiece like BERT's")

    def _pooling(self) -> str:
        if not (file := self.folder / "1_Pooling" / "config.json").exists():
            raise refusal(self.name, "it has no 1_Pooling/config.json")
        if (modules := self.folder / "modules.json").exists() and b"Dense" in modules.read_bytes():
            raise refusal(self.name, "it has a dense layer after its pooling")
        settings = read_json(file, self.name)
        flags = [key for key, is_on in settings.items() if is_on is True]
        modes = [key.removeprefix("pooling_mode_") for key in flags if "pooling_mode_" in key]
        # Newer folders name the mode instead of setting a flag for it.
        mode = settings.get("pooling_mode") or _POOLINGS.get(" ".join(modes))
        if mode not in _POOLINGS.values():
            raise refusal(self.name, "its pooling is neither the mean nor the first token")
        return str(mode)
