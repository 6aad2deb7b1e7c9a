"""Real llama-server and Ollama from conda-forge, on loopback, with a model that is on disk."""

import os
import time
from contextlib import contextmanager, suppress

import httpx2
import pytest

from tests.support.cluster import free_port
from tierline.base.errors import Unavailable
from tierline.local import conda
from tierline.local.children import Children, Command
from tierline.local.logs import Log

CONTEXT_TOKENS = 512
MODEL = "smol"
_START_TIMEOUT_S = 120
# SmolLM2's own template has no tools, so both servers get ChatML with a common form of call.
_OLLAMA_TEMPLATE = (
    "{{ if .Tools }}<|im_start|>system\nTools: {{ range .Tools }}{{ .Function.Name }} {{ end }}"
    "<|im_end|>\n{{ end }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    "{{ if .ToolCalls }}<tool_call>\n{{ range .ToolCalls }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "{{ end }}\n</tool_call>{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
_JINJA_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: "
    "{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@contextmanager
def llama_server(model_path, folder):
    port = free_port()
    with _children(folder) as children:
        program = _installed("llama.cpp>=9222=cpu*", "llama.cpp-cpu", children, folder)
        argv = [program / "llama-server", "--model", model_path, "--alias", MODEL, "--offline"]
        argv += ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", str(CONTEXT_TOKENS)]
        argv += ["--threads", "1", "--parallel", "1", "--jinja", "--metrics", "--no-warmup"]
        argv += ["--chat-template", _JINJA_TEMPLATE]
        _serve(children, Command(argv, _environment(folder), folder), port, "/health")
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama(model_path, folder):
    port = free_port()
    env = _environment(folder) | {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT_TOKENS),
    }
    (folder / "Modelfile").write_text(
        f'FROM {model_path}\nTEMPLATE """{_OLLAMA_TEMPLATE}"""\nPARAMETER num_thread 1\n'
    )
    with _children(folder) as children:
        program = _installed("ollama>=0.24=cpu*", "ollama-cpu", children, folder) / "ollama"
        _serve(children, Command([program, "serve"], env, folder), port, "/api/version")
        log = Log(folder / "create.log")
        assert children.run(Command([program, "create", MODEL], env, folder), log), log.tail()
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def _children(folder):
    children = Children(folder / "children.json")
    try:
        yield children
    finally:
        children.end_all(grace_s=2)


def _environment(folder):
    return {"HOME": str(folder), "PATH": os.defpath, "OMP_NUM_THREADS": "1"}


def _installed(spec, name, children, folder):
    if not conda.installed_bin_dirs(name):
        if not (installer := conda.find_installer()):
            pytest.skip(f"installing {spec} needs micromamba, mamba or conda")
        try:
            conda.install(installer, spec, name, children, Log(folder / "install.log"), print)
        except Unavailable as error:
            pytest.skip(str(error))
    return conda.installed_bin_dirs(name)[0]


def _serve(children, command, port, health_path):
    log = Log(command.cwd / "server.log")
    child = children.spawn(command, log)
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        while child.alive and time.monotonic() < deadline_s:
            with suppress(httpx2.TransportError):
                if http.get(health_path).is_success:
                    return
            time.sleep(0.1)
    pytest.fail(f"{command.argv[0]} did not start: {log.tail()[-5:]}")
