"""A BERT model with an uncased WordPiece tokenizer, and mean or first-token pooling."""

from collections.abc import Iterator

import gguf

from tierline_workers.convert.checkpoint import Checkpoint, Shape
from tierline_workers.llama import TRAINED_TOKENS_KEY

_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls"}


class BertCheckpoint(Checkpoint):
    family = "BERT"
    # These models are small, and reading a whole text at once is faster in F16 than in Q8_0.
    precision = "F16"
    description_files = (
        "1_Pooling/config.json",
        "modules.json",
        "sentence_bert_config.json",
        "tokenizer.json",
    )
    required_settings = (*Checkpoint.required_settings, "layer_norm_eps", "type_vocab_size")
    plain_settings = {
        "hidden_act": "gelu",
        "is_decoder": False,
        "position_embedding_type": "absolute",
        "quantization_config": None,
    }
    # Sentence embeddings use neither the pooler nor the stored list of positions.
    unused_tensors = ("pooler.dense.weight", "pooler.dense.bias", "position_ids")

    def read_description(self) -> None:
        self.tokenizer = self.read_json("tokenizer.json")
        model = self.tokenizer.get("model") or {}
        normalizer = self.tokenizer.get("normalizer") or {}
        if not (
            model.get("type") == "WordPiece"
            and model.get("continuing_subword_prefix") == "##"
            and normalizer.get("type") == "BertNormalizer"
            and normalizer.get("lowercase")
            and normalizer.get("strip_accents") is not False
        ):
            raise self.refusal("its tokenizer is not an uncased WordPiece like BERT's")
        self.pooling = self._pooling()
        # Often fewer than it has positions for, and longer texts embed worse.
        self.trained_tokens = self.config["max_position_embeddings"]
        if (self.folder / (file := "sentence_bert_config.json")).exists():
            self.trained_tokens = self.read_json(file).get("max_seq_length") or self.trained_tokens

    def _pooling(self) -> str:
        settings = self.read_json("1_Pooling/config.json")
        if (modules := self.folder / "modules.json").exists() and b"Dense" in modules.read_bytes():
            raise self.refusal("it has a dense layer after its pooling")
        flags = [key for key, is_on in settings.items() if is_on is True]
        modes = [key.removeprefix("pooling_mode_") for key in flags if "pooling_mode_" in key]
        # Newer folders name the mode instead of setting a flag for it.
        mode = settings.get("pooling_mode") or _POOLINGS.get(" ".join(modes))
        if mode not in _POOLINGS.values():
            raise self.refusal("its pooling is neither the mean nor the first token")
        return str(mode)

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_uint32(TRAINED_TOKENS_KEY, self.trained_tokens)
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType[self.pooling.upper()])

    def add_vocabulary(self, writer: gguf.GGUFWriter) -> None:
        ids = self.tokenizer["model"]["vocab"]
        added = self.tokenizer.get("added_tokens", [])
        special = {token["content"] for token in added if token["special"]}
        texts = [f"[padding{token}]" for token in range(self.config["vocab_size"])]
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
        writer.add_token_type_count(self.config["type_vocab_size"])
        writer.add_bos_token_id(ids["[CLS]"])
        writer.add_sep_token_id(ids["[SEP]"])
        writer.add_unk_token_id(ids["[UNK]"])
        writer.add_pad_token_id(ids["[PAD]"])

    def layout(self) -> Iterator[tuple[str, str, Shape]]:
        config = self.config
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        for source, target, rows in (
            ("word_embeddings", "token_embd", config["vocab_size"]),
            ("position_embeddings", "position_embd", config["max_position_embeddings"]),
            ("token_type_embeddings", "token_types", config["type_vocab_size"]),
        ):
            yield f"embeddings.{source}.weight", f"{target}.weight", (rows, hidden)
        biased: list[tuple[str, str, Shape]] = [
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
