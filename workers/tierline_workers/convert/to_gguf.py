"""Writes a safetensors checkpoint as a GGUF file."""

import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tierline.base.errors import ConfigError, one_line
from tierline_workers.convert.checkpoint import Checkpoint, refusal
from tierline_workers.convert.encoder_checkpoint import EncoderCheckpoint
from tierline_workers.convert.encoder_to_gguf import write_encoder
from tierline_workers.convert.tensors import as_float32, map_tensors, write_header
from tierline_workers.llama import native

# The unquantised copy, plus a file of a little over half its size.
_SCRATCH_BYTES_PER_WEIGHT_BYTE = 1.6


def convert(checkpoint: Checkpoint | EncoderCheckpoint, scratch: Path) -> Path:
    """The converted file, inside `scratch`. Raises ConfigError or OSError."""
    weight_bytes = sum(file.stat().st_size for file in checkpoint.weight_files())
    needed_bytes = weight_bytes * _SCRATCH_BYTES_PER_WEIGHT_BYTE
    if shutil.disk_usage(scratch).free < needed_bytes:
        raise OSError(errno.ENOSPC, f"converting needs {needed_bytes / 1e6:,.0f} MB in {scratch}")
    exact, quantised = scratch / "exact.gguf", scratch / "quantised.gguf"
    writer = gguf.GGUFWriter(exact, "llama" if isinstance(checkpoint, Checkpoint) else "bert")
    try:
        if isinstance(checkpoint, Checkpoint):
            _add_settings(writer, checkpoint)
            _add_vocabulary(writer, checkpoint)
            _write_tensors(writer, checkpoint)
        else:
            write_encoder(writer, checkpoint)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ConfigError(
            f"the files of {checkpoint.name} are damaged ({one_line(error)}); fetch them again"
        ) from error
    finally:
        writer.close()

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


def _heads(config: dict[str, Any]) -> tuple[int, int, int]:
    """The number of query heads, of key-value heads, and the width of each."""
    heads = config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    return heads, config.get("num_key_value_heads") or heads, width


def _add_settings(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    heads, kv_heads, head_width = _heads(config)
    writer.add_name(Path(checkpoint.name).name)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    model = checkpoint.tokenizer["model"]
    # The embedding table may be padded beyond the tokenizer's last token.
    texts = [f"[unused{token}]" for token in range(checkpoint.config["vocab_size"])]
    kinds = [gguf.TokenType.UNUSED] * len(texts)
    for text, token in model["vocab"].items():
        texts[token], kinds[token] = text, gguf.TokenType.NORMAL
    for added in checkpoint.tokenizer.get("added_tokens", []):
        texts[added["id"]] = added["content"]
        kinds[added["id"]] = (
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(checkpoint.pre_tokenizer)
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])

    def token_id(key: str) -> int | None:
        named = checkpoint.tokenizer_config.get(key)
        text = named["content"] if isinstance(named, dict) else named
        return texts.index(text) if text else None

    if (eos := token_id("eos_token")) is None:
        raise refusal(checkpoint.name, "its tokenizer_config.json has no eos_token")
    writer.add_eos_token_id(eos)
    bos = token_id("bos_token")
    writer.add_bos_token_id(eos if bos is None else bos)
    # Transformers leaves the first token of a chat to the template.
    writer.add_add_bos_token(False)
    writer.add_chat_template(checkpoint.chat_template)


def _layout(config: dict[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's name in the checkpoint, its name in GGUF, and its shape."""
    heads, kv_heads, head_width = _heads(config)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    yield "model.embed_tokens", "token_embd", (config["vocab_size"], hidden)
    yield "model.norm", "output_norm", (hidden,)
    if not config.get("tie_word_embeddings"):
        yield "lm_head", "output", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for source, target, shape in (
            ("input_layernorm", "attn_norm", (hidden,)),
            ("self_attn.q_proj", "attn_q", (heads * head_width, hidden)),
            ("self_attn.k_proj", "attn_k", (kv_heads * head_width, hidden)),
            ("self_attn.v_proj", "attn_v", (kv_heads * head_width, hidden)),
            ("self_attn.o_proj", "attn_output", (hidden, heads * head_width)),
            ("post_attention_layernorm", "ffn_norm", (hidden,)),
            ("mlp.gate_proj", "ffn_gate", (inner, hidden)),
            ("mlp.up_proj", "ffn_up", (inner, hidden)),
            ("mlp.down_proj", "ffn_down", (hidden, inner)),
        ):
            yield f"model.layers.{layer}.{source}", f"blk.{layer}.{target}", shape


def _write_tensors(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    # Older checkpoints store the rotary frequencies, which llama.cpp computes.
    found = map_tensors(checkpoint.weight_files(), checkpoint.name, skip=("rotary_emb.inv_freq",))
    tensors = {}
    for source, target, shape in _layout(checkpoint.config):
        tensor = found.pop(f"{source}.weight", None)
        if tensor is None or tensor.data.shape != shape:
            raise refusal(checkpoint.name, f"it has no tensor {source}.weight of shape {shape}")
        tensors[f"{target}.weight"] = as_float32(tensor) if len(shape) == 1 else tensor
    found.pop("lm_head.weight", None)  # a stored copy of tied embeddings
    if found:
        raise refusal(checkpoint.name, f"its tensor {min(found)} is not part of a plain Llama")

    write_header(writer, tensors)
    *_, head_width = _heads(checkpoint.config)
    for name, tensor in tensors.items():
        rotary = name.endswith(("attn_q.weight", "attn_k.weight"))
        writer.write_tensor_data(_interleave(tensor.data, head_width) if rotary else tensor.data)


def _interleave(weights: NDArray[Any], head_width: int) -> NDArray[Any]:
    """Transformers rotates row i of a head with row i + width/2; llama.cpp, with its neighbour."""
    order = np.arange(head_width).reshape(2, -1).T.ravel()
    by_head = weights.reshape(-1, head_width, weights.shape[1])
    return by_head[:, order].reshape(weights.shape)
