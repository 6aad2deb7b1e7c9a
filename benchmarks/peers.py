"""Installs and starts DBOS and LiteLLM, in an environment of their own in the cache folder."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import yaml

from tests.support.cluster import eventually, free_port
from tierline_workers.convert.files import models_dir

PINS = ["dbos==3.9.0", "litellm[proxy]==1.108.22", "openai==3.76.1"]


def _program(name):
    folder = models_dir().with_name("peers")
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text().split() != PINS:
        print(f"Installing {', '.join(PINS)} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-qq", *PINS], check=True)
        stamp.write_text(" ".join(PINS))
    return folder / "bin" / name


class Peer:
    def __init__(self, stack, base_url, database_url, beside=()):
        worker = Path(__file__).with_name("peer_worker.py")
        self._process = subprocess.Popen(
            [_program("python"), "-P", worker, stack, base_url, database_url],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Like a runner, since Linux may share cores out by session.
            start_new_session=True,
        )
        self.pids = [self._process.pid, *beside]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.communicate()

    def run(self, tasks, steps, prompt, threads):
        print(json.dumps([tasks, threads, steps, prompt]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@contextmanager
def litellm_proxy(folder, base_url):
    """With no spend database. Gives its base URL and its process id."""
    model = {"model": "openai/instant", "api_base": base_url, "api_key": "none"}
    config = {
        "model_list": [{"model_name": "instant", "litellm_params": model}],
        "general_settings": {"master_key": "sk-benchmark"},
    }
    (path := folder / "litellm.yaml").write_text(yaml.safe_dump(config))
    address = f"http://127.0.0.1:{(port := free_port())}"
    with (folder / "litellm.log").open("w") as log:
        process = subprocess.Popen(
            [_program("litellm"), "--config", path, "--host", "127.0.0.1", "--port", str(port)],
            # Or else it fetches its price list from the internet.
            env=os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"},
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def is_up():
        assert process.poll() is None, (folder / "litellm.log").read_text()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{address}/health/liveliness", trust_env=False).is_success

    try:
        eventually(is_up, timeout_s=120)
        yield f"{address}/v1", process.pid
    finally:
        process.kill()
        process.wait()
