"""Describes a BERT checkpoint in GGUF's terms."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf

from tierline_workers.convert.checkpoint import refusal
from tierline_workers.convert.encoder_checkpoint import EncoderCheckpoint
from tierline_workers.convert.tensors import as_float32, map_tensors, write_header
from tierline_workers.llama.native import TRAINED_TOKENS_KEY


def write_encoder(writer: gguf.GGUFWriter, checkpoint: EncoderCheckpoint) -> None:
    config = checkpoint.config
    writer.add_name(Path(checkpoint.name).name)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_uint32(TRAINED_TOKENS_KEY, checkpoint.trained_tokens)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType[checkpoint.pooling.upper()])
    _add_vocabulary(writer, checkpoint)
    _write_tensors(writer, checkpoint)


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: EncoderCheckpoint) -> None:
    ids = checkpoint.tokenizer["model"]["vocab"]
    added = checkpoint.tokenizer.get("added_tokens", [])
    special = {token["content"] for token in added if token["special"]}
    texts = [f"[padding{token}]" for token in range(checkpoint.config["vocab_size"])]
    kinds = [gguf.TokenType.UNUSED] * len(texts)
    for text, token in ids.items():
        if text in special:
            texts[token], kinds[token] = text, gguf.TokenType.CONTROL
        else:
            # WordPiece marks the pieces that continue a word; llama.cpp, those that start one.
            texts[token] = text[2:] if text.startswith("##") else f"\u2581{text}"
            kinds[token] = gguf.TokenType.NORMAL
    writer.add_tokenizer_model("bert")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_type_count(checkpoint.config["type_vocab_size"])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])


def _layout(config: dict[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's name in the checkpoint, its name in GGUF, and its shape."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    for source, target, rows in (
        ("word_embeddings", "token_embd", config["vocab_size"]),
        ("position_embeddings", "position_embd", config["max_position_embeddings"]),
        ("token_type_embeddings", "token_types", config["type_vocab_size"]),
    ):
        yield f"embeddings.{source}.weight", f"{target}.weight", (rows, hidden)
    biased: list[tuple[str, str, tuple[int, ...]]] = [
        ("embeddings.LayerNorm", "token_embd_norm", (hidden,))
    ]
    for layer in range(config["num_hidden_layers"]):
        for source, target, shape in (
            ("attention.self.query", "attn_q", (hidden, hidden)),
            ("attention.self.key", "attn_k", (hidden, hidden)),
            ("attention.self.value", "attn_v", (hidden, hidden)),
            ("attention.output.dense", "attn_output", (hidden, hidden)),
            ("attention.output.LayerNorm", "attn_output_norm", (hidden,)),
            ("intermediate.dense", "ffn_up", (inner, hidden)),
            ("output.dense", "ffn_down", (hidden, inner)),
            ("output.LayerNorm", "layer_output_norm", (hidden,)),
        ):
            biased.append((f"encoder.layer.{layer}.{source}", f"blk.{layer}.{target}", shape))
    for source, target, size in biased:
        yield f"{source}.weight", f"{target}.weight", size
        yield f"{source}.bias", f"{target}.bias", size[:1]


def _write_tensors(writer: gguf.GGUFWriter, checkpoint: EncoderCheckpoint) -> None:
    # Sentence embeddings use neither the pooler nor the stored list of positions.
    unused = ("pooler.dense.weight", "pooler.dense.bias", "position_ids")
    found = map_tensors(checkpoint.weight_files(), checkpoint.name, skip=unused)
    tensors = {}
    for source, target, shape in _layout(checkpoint.config):
        tensor = found.pop(source, None)
        if tensor is None or tensor.data.shape != shape:
            raise refusal(checkpoint.name, f"it has no tensor {source} of shape {shape}")
        is_added = len(shape) == 1 or target.startswith(("position_embd", "token_types"))
        tensors[target] = as_float32(tensor) if is_added else tensor
    if found:
        raise refusal(checkpoint.name, f"its tensor {min(found)} is not part of a plain BERT")
    write_header(writer, tensors)
    for tensor in tensors.values():
        writer.write_tensor_data(tensor.data)
