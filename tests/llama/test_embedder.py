import base64
import json
import math
import re
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from tierline.base.errors import ConfigError
from tierline.engines.registry import read_tier
from tierline.wire.model import EngineError, ModelRequest
from tierline_workers.convert.files import check_model, resolve_model
from tierline_workers.convert.hub import HubRepo
from tierline_workers.convert.to_gguf import open_checkpoint
from tierline_workers.llama.chat import LlamaModel
from tierline_workers.llama.embedder import MAX_WINDOWS, Embedder
from tierline_workers.llama.question import Question

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def snapshot():
    cached = huggingface_hub.try_to_load_from_cache(NAME, "model.safetensors")
    if isinstance(cached, str):
        return Path(cached).parent
    return open_checkpoint(HubRepo(NAME).download(), NAME, HubRepo(NAME).fetch).folder


@pytest.fixture
def folder(snapshot, tmp_path, monkeypatch):
    monkeypatch.setenv("TIERLINE_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "encoder"
    (folder / "1_Pooling").mkdir(parents=True)
    for file in [*snapshot.rglob("*.json"), snapshot / "model.safetensors"]:
        (folder / file.relative_to(snapshot)).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def path():
    return resolve_model(NAME, base_dir=Path(__file__).parent)


@pytest.fixture(scope="module")
def embedder(path):
    return Embedder(path)


def change(file, values):
    content = json.loads(file.read_bytes())
    file.unlink()
    file.write_text(
        json.dumps([*content, values] if isinstance(content, list) else content | values)
    )


def ask(embedder, *texts, timeout_s=60):
    messages = [{"role": "user", "content": text} for text in texts]
    request = ModelRequest(messages=messages, max_output_tokens=1)
    [(_, outcome)] = embedder.answer([Question(request, timeout_s)])
    if isinstance(outcome, EngineError):
        raise outcome
    return outcome


def forward(folder, pieces):
    """BERT's last hidden states, from the original weights."""
    tensors = open_checkpoint(folder, NAME).map_tensors()
    weights = {name: tensor.data for name, tensor in tensors.items()}
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    ids = [vocabulary[piece] for piece in f"[CLS] {pieces} [SEP]".split()]

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    x = weights["embeddings.word_embeddings.weight"][ids]
    x = x + weights["embeddings.position_embeddings.weight"][: len(ids)]
    x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for layer in (f"encoder.layer.{number}" for number in range(6)):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{part}").reshape(-1, 12, 32).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        attention = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(32))
        mixed = (attention / attention.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, 384)
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        inner = dense(x, f"{layer}.intermediate.dense")
        inner = inner * (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + dense(inner, f"{layer}.output.dense"), f"{layer}.output")
    return x


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_a_batch_matches_a_forward_pass_of_the_original_weights(embedder, snapshot):
    pieces = {
        "Where's my CARD?": "where ' s my card ?",
        "The café embeddings cost $5.": "the cafe em ##bed ##ding ##s cost $ 5 .",
        "[SEP]": "[ sep ]",
        "": "",
    }
    vectors = embedder.embed(list(pieces))
    assert (vectors.shape, vectors.dtype) == ((4, 384), np.float32)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    for vector, expected in zip(vectors, pieces.values(), strict=True):
        assert cosine(vector, forward(snapshot, expected).mean(0)) > 0.9999


def test_a_folder_is_pooled_as_its_settings_say(folder):
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    change(folder / "1_Pooling/config.json", flags)
    assert check_model("encoder", base_dir=folder.parent) == "will be converted on first start"
    converted = resolve_model("encoder", base_dir=folder.parent)
    [vector] = Embedder(resolve_model(str(converted), base_dir=folder)).embed(["a lost card"])
    assert cosine(vector, forward(folder, "a lost card")[0]) > 0.9999


@pytest.mark.parametrize(
    ("file", "values", "cause"),
    [
        ("config.json", {"hidden_act": "relu"}, "sets hidden_act"),
        ("config.json", {"num_hidden_layers": 5}, "not part of a plain BERT"),
        ("tokenizer.json", {"normalizer": {"type": "BertNormalizer"}}, "uncased WordPiece"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "its pooling is neither"),
        ("modules.json", {"type": "sentence_transformers.models.Dense"}, "a dense layer"),
    ],
)
def test_what_would_not_convert_exactly_is_refused(file, values, cause, folder):
    change(folder / file, values)
    with pytest.raises(ConfigError, match=cause):
        resolve_model("encoder", base_dir=folder.parent)


def test_many_texts_keep_their_order(embedder):
    texts = [str(number) for number in range(40)]
    alone = np.vstack([embedder.embed([text]) for text in texts[::13]])
    assert (alone @ embedder.embed(texts).T).argmax(1).tolist() == [0, 13, 26, 39]
    assert embedder.embed([]).shape == (0, 384)


def test_odd_characters_do_not_hide_the_text(embedder):
    plain, *odd = embedder.embed(["lost card", "lost\0card", "\ud800 lost card", "\0\n lost card"])
    assert min(odd @ plain) > 0.8


def test_a_long_text_is_read_to_its_end_in_bounded_work(embedder):
    start, end = "The weather is mild. " * 50_000, "My card was stolen. " * 60
    answer = ask(embedder, start + end)
    assert answer.usage.input_tokens == MAX_WINDOWS * 256
    vector = np.frombuffer(base64.b64decode(answer.embeddings[0]), "<f2")
    opening, ending = embedder.embed([start[:1000], end[:1000]])
    assert vector @ opening > vector @ ending > opening @ ending + 0.1


def test_a_request_gets_a_vector_for_each_message(embedder):
    answer = ask(embedder, "a lost card", "hello")
    vectors = [np.frombuffer(base64.b64decode(packed), "<f2") for packed in answer.embeddings]
    assert np.allclose(vectors, embedder.embed(["a lost card", "hello"]), atol=1e-3)
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (8, 0)
    with pytest.raises(EngineError, match="plain text only"):
        ask(embedder, [{"type": "image_url"}])
    with pytest.raises(EngineError, match="did not finish in 0 s"):
        ask(embedder, "hello", timeout_s=0)


def test_a_model_on_the_wrong_engine_is_named(path, model_path):
    with pytest.raises(ConfigError, match="is not an embedding model"):
        Embedder(model_path)
    with pytest.raises(ConfigError, match=re.escape("set `engine: learned`")):
        LlamaModel(path, context_tokens=None, threads=1, params={})


def test_a_learned_tier_is_a_pool_of_workers_that_takes_no_sampling_keys():
    keys = {"engine": "learned", "model": NAME, "threads": 2, "price": {"usd_per_hour": 0.01}}
    tier = read_tier(keys)
    assert (tier.has_workers, tier.is_billed_by_worker, tier.provider) == (True, True, "llama.cpp")
    for key, value in {"params": {"seed": 1}, "images": True, "context_tokens": 99}.items():
        with pytest.raises(ValueError, match=f"the learned engine takes no .?{key}"):
            read_tier(keys | {key: value})
