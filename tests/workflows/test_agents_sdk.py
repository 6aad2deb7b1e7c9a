"""The OpenAI Agents SDK, whose exporter is pointed at a server of the test's own."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.cluster import clean_environment

SCRIPT = """
import json, os, subprocess
from unittest.mock import Mock

import openai.resources.chat, openai.types.responses

from tierline import as_step, workflow
from tierline.testing import calls, in_order, run_workflow

own_processor = Mock()


def load_sdk():
    import agents
    from agents.tracing.processors import default_exporter

    default_exporter().endpoint = os.environ["COLLECTOR"]
    if own_processor.is_added is not True:
        own_processor.is_added = True
        agents.add_trace_processor(own_processor)
    return agents


@as_step
def look_up(name: str) -> str:
    return "flu"


@workflow
def chat(run, text: str):
    agents = load_sdk()
    model = agents.OpenAIChatCompletionsModel("tierline", run.async_openai_client("chat"))
    agent = agents.Agent("nurse", model=model, tools=[agents.function_tool(look_up)])
    return agents.Runner.run_sync(agent, text).final_output


def try_out(name, disabled=None):
    # In a fork, which spares each trial the seconds that the imports take.
    if os.fork():
        return os.wait()
    os.environ.update({"OPENAI_AGENTS_DISABLE_TRACING": disabled} if disabled else {})
    turns = in_order(calls(look_up, name="Mei"), "Rest.")
    result = run_workflow(chat, f"What ails Mei? ({name})", answers={"chat": turns})
    load_sdk().flush_traces()
    in_a_child = subprocess.getoutput("echo $OPENAI_AGENTS_DISABLE_TRACING")
    kinds = [step.kind for step in result.steps]
    print(json.dumps([name, kinds, own_processor.on_span_end.called, in_a_child]), flush=True)
    os._exit(0)


try_out("imported in a task")
load_sdk()
try_out("imported first")
try_out("all off", disabled="1")
try_out("asked for", disabled="0")
"""


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(204)
        self.end_headers()


@pytest.fixture
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.received, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_traces_are_uploaded_only_on_request_and_own_processors_still_get_them(collector):
    env = {k: v for k, v in clean_environment().items() if not k.startswith("OPENAI_")}
    env |= {"OPENAI_API_KEY": "made-up", "COLLECTOR": collector.url, "NO_PROXY": "*"}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True)
    assert set(re.findall(r"What ails Mei\? \((.*?)\)", str(collector.received))) == {"asked for"}
    steps = ["model", "tool", "model"]
    assert list(map(json.loads, printed.splitlines())) == [
        ["imported in a task", steps, True, "1"],
        ["imported first", steps, True, "1"],
        ["all off", steps, False, "1"],
        ["asked for", steps, True, "0"],
    ]
