import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from tierline.base.errors import ConfigError
from tierline.local import conda
from tierline_workers.convert.files import check_model, models_dir, resolve_model
from tierline_workers.convert.hub import HubRepo
from tierline_workers.convert.to_gguf import open_checkpoint

# The hub client reads its settings on import, so each of these runs in a process of its own.
RESOLVE = """
import sys
from pathlib import Path
from tierline.base.errors import ConfigError
from tierline_workers.convert.files import check_model, resolve_model
for model in sys.argv[1:]:
    try:
        print(check_model(model, base_dir=Path.cwd()))
        assert "llama_cpp" not in sys.modules
        print(resolve_model(model, base_dir=Path.cwd(), progress=print))
    except ConfigError as error:
        print("refused:", error)
"""
HUB_FILES = {
    "/acme/tiny/resolve/main/q8/tiny.gguf": b"GGUF tiny",
    "/acme/tiny/resolve/main/big-00001-of-00002.gguf": b"GGUF one",
    "/acme/tiny/resolve/main/big-00002-of-00002.gguf": b"GGUF two",
    "/acme/tiny/resolve/main/page.gguf": b"<html>",
    "/acme/mpnet/resolve/main/config.json": b'{"architectures": ["MPNetModel"]}',
}
HUB_REFUSALS = {
    "tiny": (404, "EntryNotFound"),
    "gated": (403, "GatedRepo"),
    "blocked": (403, ""),
    "nothing": (404, "RepoNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        body = HUB_FILES.get(self.path, b"")
        status, code = (200, "") if body else HUB_REFUSALS[self.path.split("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(HUB_FILES.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIERLINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture(scope="session")
def snapshot(model_name):
    repo = HubRepo(model_name)
    return open_checkpoint(repo.download(), model_name, repo.fetch).folder


@pytest.fixture
def folder(snapshot, tmp_path):
    (tmp_path / "my model").mkdir()
    for file in snapshot.iterdir():
        (tmp_path / "my model" / file.name).symlink_to(file)
    return tmp_path / "my model"


def start(models, cwd, hub, **env):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(cwd / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    return subprocess.Popen(
        [sys.executable, "-c", RESOLVE, *models],
        cwd=cwd,
        env=inherited | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def lines_of(process):
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    return out.splitlines()


def rewrite(file, content):
    file.unlink()  # it is a link into the hub's cache
    file.write_bytes(content)


def test_the_cache_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TIERLINE_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert models_dir() == tmp_path / ".cache/tierline/models"
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert models_dir() == Path("/xdg/tierline/models")
    monkeypatch.setenv("TIERLINE_CACHE", "~/mine")
    assert models_dir() == tmp_path / "mine/models"
    monkeypatch.setattr(conda, "is_root", lambda: False)
    assert conda.programs_dir() == tmp_path / "mine/programs"


def test_a_path_is_relative_to_the_project_or_to_home(tmp_path, monkeypatch):
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve_model("m.gguf", base_dir=tmp_path) == tmp_path / "m.gguf"
    assert resolve_model("~/m.gguf", base_dir=tmp_path / "other") == tmp_path / "m.gguf"
    assert check_model("m.gguf", base_dir=tmp_path) == f"found at {tmp_path / 'm.gguf'}"


@pytest.mark.parametrize("function", [resolve_model, check_model])
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("", "model is empty"),
        ("gone.gguf", "does not exist"),
        ("weights/gone.gguf", "does not exist"),
        ("models/q8/gone.gguf", "does not exist"),
        ("./a/b/gone.gguf", "does not exist"),
        ("notes.gguf", "is not a GGUF file"),
        ("models", "has no config.json"),
    ],
)
def test_a_bad_path_is_named(function, model, cause, tmp_path, cache):
    (tmp_path / "models").mkdir()
    (tmp_path / "notes.gguf").write_text("hello")
    with pytest.raises(ConfigError, match=cause):
        function(model, base_dir=tmp_path)


def test_a_hub_file_is_downloaded_once(hub, cache, tmp_path):
    models = ["acme/tiny/q8/tiny.gguf", "acme/tiny/big-00001-of-00002.gguf"]
    status, _, whole, _, _, first_part = lines_of(start(models, tmp_path, hub))
    assert status == "will be downloaded on first start"
    assert Path(whole).is_relative_to(cache)
    assert Path(whole).read_bytes() == b"GGUF tiny"
    assert Path(first_part).with_name("big-00002-of-00002.gguf").read_bytes() == b"GGUF two"

    hub.requests.clear()
    assert lines_of(start(models[:1], tmp_path, hub)) == [f"cached at {whole}", whole]
    assert hub.requests == []


def test_each_hub_failure_is_one_line(hub, cache, tmp_path):
    causes = {
        "acme/nothing": "the hub has no model acme/nothing",
        "acme/gated/m.gguf": "acme/gated is gated",
        "acme/blocked": "HTTP 403",
        "acme/tiny/gone.gguf": "has no file gone.gguf",
        "acme/tiny": "acme/tiny/FILE.gguf",
        "acme/tiny/page.gguf": "is not a GGUF file",
        "acme/mpnet": "its architecture is MPNetModel",
        "acme/a--b": "not a valid hub name",
    }
    lines = lines_of(start(causes, tmp_path, hub))
    refusals = [line for line in lines if not line.startswith(("will be", "Downloading"))]
    for refusal, cause in zip(refusals, causes.values(), strict=True):
        assert refusal.startswith("refused:") and cause in refusal


def test_only_a_cached_model_works_offline(hub, model_name, model_path, tmp_path):
    lines = lines_of(start([model_name, "acme/other"], tmp_path, hub, HF_HUB_OFFLINE="1"))
    assert lines[:2] == [f"cached at {model_path}", str(model_path)]
    assert lines[-1].startswith("refused: cannot reach the hub")


def test_two_processes_convert_a_folder_once(hub, folder, model_path, cache, tmp_path):
    processes = [start([folder.name], tmp_path, hub) for _ in range(2)]
    first, second = map(lines_of, processes)
    assert sum(line.startswith("Converting") for line in first + second) == 1
    assert first[-1] == second[-1]
    assert sorted(file.suffix for file in cache.iterdir()) == [".gguf", ".lock"]
    assert Path(first[-1]).read_bytes()[-(2**20) :] == model_path.read_bytes()[-(2**20) :]

    rewrite(folder / "config.json", (folder / "config.json").read_bytes() + b"\n")
    assert check_model(folder.name, base_dir=tmp_path) == "will be converted on first start"


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, "rope scaling"),
        ("config.json", {"attention_bias": True}, "attention_bias"),
        ("config.json", {"tie_word_embeddings": False}, "no tensor lm_head"),
        ("config.json", {"num_hidden_layers": 29}, "model.layers.29"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, "tokenizer"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "tokenizer"),
        ("tokenizer_config.json", {"chat_template": None}, "no chat template"),
    ],
)
def test_what_would_not_convert_exactly_is_refused(file, change, cause, folder, cache):
    rewrite(folder / file, json.dumps(json.loads((folder / file).read_bytes()) | change).encode())
    with pytest.raises(ConfigError, match=cause):
        resolve_model(str(folder), base_dir=folder)
    assert [file.suffix for file in cache.iterdir()] == [".lock"]


def test_cut_off_weights_are_refused(folder, cache):
    with (folder / "model.safetensors").open("rb") as weights:
        rewrite(folder / "model.safetensors", weights.read(2**20))
    with pytest.raises(ConfigError, match="damaged"):
        resolve_model(str(folder), base_dir=folder)


def test_a_full_disk_is_named(folder, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(ConfigError, match=r"no disk space.*needs 4\d\d MB.*TIERLINE_CACHE"):
        resolve_model(str(folder), base_dir=folder)
