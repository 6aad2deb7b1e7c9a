"""Three ways to run one GGUF file. Each opens as a function from a request to its answer's text."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress

import httpx2
import llama_cpp

from tierline_workers.convert.files import models_dir
from tierline_workers.llama.chat import LlamaModel
from tierline_workers.llama.prompt import build_prompt
from tierline_workers.llama.question import Question

CONTEXT_TOKENS = 1024
SLOTS = 4
SERVER_FLAGS = (
    *("--parallel", str(SLOTS), "--ctx-size", str(SLOTS * CONTEXT_TOKENS)),
    *("--no-kv-unified", "--cache-ram", "0", "--flash-attn", "off"),
)
_TIMEOUT_S = 300


class Unavailable(Exception):
    pass


@contextmanager
def tierline(path, threads, **shortcuts):
    model = LlamaModel(path, context_tokens=CONTEXT_TOKENS, threads=threads, params={}, **shortcuts)
    with closing(model):
        yield lambda request: model.generate(Question(request, timeout_s=_TIMEOUT_S)).text


@contextmanager
def stock(path, threads):
    model = llama_cpp.Llama(
        str(path), n_ctx=CONTEXT_TOKENS, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    with closing(model):
        yield lambda request: _text(model.create_chat_completion(**_chat_body(request)))


@contextmanager
def llama_server(path, threads):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [find_llama_server(), "--model", path, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", str(threads), "--threads-batch", str(threads), *SERVER_FLAGS]
    # conda-forge's build hands large batches to MKL, which has threads of its own.
    environment = os.environ | {"MKL_NUM_THREADS": str(threads)}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as server,
        httpx2.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=_TIMEOUT_S, trust_env=False
        ) as client,
    ):

        def ask(request):
            response = client.post("/v1/chat/completions", json=_chat_body(request))
            return _text(response.raise_for_status().json())

        try:
            _wait_until_ready(client, server, log)
            yield ask
        finally:
            server.kill()


def find_llama_server():
    """Raises Unavailable."""
    folder = models_dir().with_name("llama-server")
    program = folder / "bin" / "llama-server"
    if found := shutil.which("llama-server") or shutil.which(program):
        return found
    if not shutil.which("micromamba"):
        raise Unavailable("put llama-server on PATH, or micromamba so that it can be installed")
    print(f"Installing conda-forge's llama.cpp (about 1 GB) in {folder}", flush=True)
    command = ["micromamba", "create", "-y", "-p", folder, "--override-channels"]
    done = subprocess.run(
        [*command, "-c", "conda-forge", "llama.cpp=*=cpu*"], capture_output=True, text=True
    )
    if done.returncode:
        cause = _last_line(done.stderr)
        raise Unavailable(f"micromamba could not install it ({cause}); put llama-server on PATH")
    return str(program)


def _wait_until_ready(client, server, log):
    deadline_s = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline_s:
        with suppress(httpx2.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.1)
    log.seek(0)
    raise Unavailable(f"it did not start ({_last_line(log.read())}); try a newer build")


def _last_line(text):
    return text.strip().rpartition("\n")[2]


def _chat_body(request):
    """With the line that Tierline adds to the system prompt, so that all read the same tokens."""
    return {
        "messages": [{"role": t.role, "content": t.content} for t in build_prompt(request).turns],
        "response_format": {"type": "json_object", "schema": request.output_schema},
        "max_tokens": request.max_output_tokens,
        "temperature": 0,
        "repeat_penalty": 1,
    }


def _text(completion):
    return completion["choices"][0]["message"]["content"]
