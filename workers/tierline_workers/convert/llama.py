"""A Llama model with a byte-level BPE tokenizer and a chat template."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tierline.base.errors import ConfigError
from tierline_workers.convert.checkpoint import Checkpoint, Shape, Tensor

_PLAIN_BPE_UNSET = (
    "byte_fallback",
    "continuing_subword_prefix",
    "dropout",
    "end_of_word_suffix",
    "ignore_merges",
)


class LlamaCheckpoint(Checkpoint):
    family = "Llama"
    precision = "Q8_0"
    description_files = (
        "chat_template.jinja",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    )
    required_settings = (*Checkpoint.required_settings, "rms_norm_eps")
    plain_settings = {
        "attention_bias": False,
        "hidden_act": "silu",
        "mlp_bias": False,
        "partial_rotary_factor": 1,
        "quantization_config": None,
        "rope_interleaved": False,
        "rope_scaling": None,
        "sliding_window": None,
    }
    # Older checkpoints store the rotary frequencies, which llama.cpp computes.
    unused_tensors: tuple[str, ...] = ("rotary_emb.inv_freq",)

    def __init__(self, folder: Path, name: str, config: dict[str, Any]) -> None:
        super().__init__(folder, name, config)
        # Transformers 5 moved the rotary settings under one key.
        rope = config.get("rope_parameters") or {}
        others = rope.keys() - {"rope_type", "rope_theta"}
        if others or rope.get("rope_type", "default") != "default":
            raise self.refusal("its config.json sets rope scaling, which is not supported")
        self.config = {"rope_theta": 10_000.0} | config | rope
        if config.get("tie_word_embeddings"):
            self.unused_tensors += ("lm_head.weight",)

    def read_description(self) -> None:
        self.tokenizer = self.read_json("tokenizer.json")
        self.tokenizer_config = self.read_json("tokenizer_config.json")
        self.pre_tokenizer = self._pre_tokenizer()
        self.chat_template = self._chat_template()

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
        raise self.refusal("its tokenizer is not a byte-level BPE like GPT-2's or SmolLM's")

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

    def _heads(self) -> tuple[int, int, int]:
        """The number of query heads, of key-value heads, and the width of each."""
        heads = self.config["num_attention_heads"]
        width = self.config.get("head_dim") or self.config["hidden_size"] // heads
        return heads, self.config.get("num_key_value_heads") or heads, width

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        heads, kv_heads, head_width = self._heads()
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

    def add_vocabulary(self, writer: gguf.GGUFWriter) -> None:
        model = self.tokenizer["model"]
        # The embedding table may be padded beyond the tokenizer's last token.
        texts = [f"[unused{token}]" for token in range(self.config["vocab_size"])]
        kinds = [gguf.TokenType.UNUSED] * len(texts)
        for text, token in model["vocab"].items():
            texts[token], kinds[token] = text, gguf.TokenType.NORMAL
        for added in self.tokenizer.get("added_tokens", []):
            texts[added["id"]] = added["content"]
            kinds[added["id"]] = (
                gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
            )
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(texts)
        writer.add_token_types(kinds)
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])

        def token_id(key: str) -> int | None:
            named = self.tokenizer_config.get(key)
            text = named["content"] if isinstance(named, dict) else named
            return texts.index(text) if text else None

        if (eos := token_id("eos_token")) is None:
            raise self.refusal("its tokenizer_config.json has no eos_token")
        writer.add_eos_token_id(eos)
        bos = token_id("bos_token")
        writer.add_bos_token_id(eos if bos is None else bos)
        # Transformers leaves the first token of a chat to the template.
        writer.add_add_bos_token(False)
        writer.add_chat_template(self.chat_template)

    def layout(self) -> Iterator[tuple[str, str, Shape]]:
        heads, kv_heads, head_width = self._heads()
        hidden, inner = self.config["hidden_size"], self.config["intermediate_size"]
        table = (self.config["vocab_size"], hidden)
        yield "model.embed_tokens.weight", "token_embd.weight", table
        yield "model.norm.weight", "output_norm.weight", (hidden,)
        if not self.config.get("tie_word_embeddings"):
            yield "lm_head.weight", "output.weight", table
        for layer in range(self.config["num_hidden_layers"]):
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
                yield f"model.layers.{layer}.{source}.weight", f"blk.{layer}.{target}.weight", shape

    def data_of(self, name: str, tensor: Tensor) -> NDArray[Any]:
        if not name.endswith(("attn_q.weight", "attn_k.weight")):
            return tensor.data
        # Transformers rotates row i of a head with row i + width/2; llama.cpp, with its neighbour.
        *_, head_width = self._heads()
        order = np.arange(head_width).reshape(2, -1).T.ravel()
        by_head = tensor.data.reshape(-1, head_width, tensor.data.shape[1])
        return by_head[:, order].reshape(tensor.data.shape)
