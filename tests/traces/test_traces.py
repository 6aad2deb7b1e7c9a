import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from celery import Celery
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from tests.support.cluster import eventually
from tests.support.model_server import Answer

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
FLOWS = {"traced_flows.py": Path(__file__).parents[1] / "support" / "traced_flows.py"}


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.is_awake.wait(60)
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            self.server.keys.add(self.headers["Authorization"])
            request = ExportTraceServiceRequest.FromString(gzip.decompress(body))
            self.server.spans += request.resource_spans[0].scope_spans[0].spans
        self.send_response(status)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as http:
        http.spans, http.statuses, http.keys, http.is_awake = [], [], set(), threading.Event()
        http.is_awake.set()
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield http
        http.shutdown()


@pytest.fixture(scope="module")
def cluster(start_cluster, collector):
    url = f"http://127.0.0.1:{collector.server_port}/v1/traces"
    export = {"all": {"url": url, "headers_env": "OTLP_HEADERS", "region": "us"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTLP_HEADERS", "Authorization=Basic%20abc")
        return start_cluster(
            [{"route": ["cheap"]}],
            FLOWS,
            workflows=["traced_flows"],
            traces={"export": export, "keep_attributes": ["order.*"]},
            runner={"region": "onprem"},
        )


def spans_of(cluster, task):
    return cluster.sql("SELECT * FROM tierline.spans WHERE task_id = %s", task["id"])


def exported(collector, task):
    def arrived():
        spans = [s for s in collector.spans if s.trace_id.hex() == task["trace_id"]]
        return any(span.name.startswith("invoke_workflow") for span in spans) and spans

    return eventually(arrived)


def test_one_trace_runs_from_the_submitter_through_a_restart_to_the_model_server(
    cluster, server, collector
):
    server.respond = lambda request: Answer("One two three four five six.", drip_s=0.01)
    headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-00", "tracestate": "shop=7"}
    body = {"workflow": "traced", "input": {"waits": True}}
    handle = cluster.client.task(
        cluster.http.post("/v1/tasks", json=body, headers=headers).json()["id"]
    )
    eventually(lambda: handle.get()["state"] == "waiting" and len(collector.spans) == 4)
    eventually(lambda: not cluster.sql("SELECT FROM tierline.span_outbox"))
    cluster.restart_runner()
    handle.signal("go", 1)
    task = handle.wait(60)

    spans = spans_of(cluster, task)
    names = {span["span_id"]: span["name"] for span in spans} | {PARENT_ID: "the submitter"}
    assert {span["trace_id"] for span in spans} == {TRACE_ID}
    root = "invoke_workflow traced"
    assert sorted((span["name"], names[span["parent_span_id"]]) for span in spans) == [
        ("chat cheap", root),
        ("connect", "query"),
        ("execute_tool find_order", root),
        ("execute_tool notify", root),
        (root, "the submitter"),
        ("query", "execute_tool find_order"),
        ("queue", root),
        ("queue", root),
        ("send", "execute_tool notify"),
        ("wait", root),
    ]
    by_name = {span["name"]: span for span in spans}
    chat, [sent] = by_name["chat cheap"], server.headers
    assert sent["traceparent"] == f"00-{TRACE_ID}-{chat['span_id']}-01"
    assert sent["tracestate"] == "shop=7"
    assert by_name["query"]["attributes"] == {"order.id": "A-17", "rows": 1}
    assert "private" not in str(spans)

    [attempt] = task["steps"][-1]["attempts"]
    assert chat["attributes"]["gen_ai.usage.input_tokens"] == attempt["input_tokens"]
    assert attempt["bytes_sent"] == int(sent["Content-Length"])
    assert (attempt["from_region"], attempt["region"], attempt["hop_number"]) == ("onprem", "eu", 1)
    assert attempt["between_tokens_ms"] > 0
    assert {span.span_id.hex() for span in exported(collector, task)} == set(names) - {PARENT_ID}
    assert collector.keys == {"Basic abc"}
    assert "hop 1 onprem > eu" in cluster.cli("show", task["id"]).stdout


def test_each_way_of_submitting_continues_a_trace(cluster, server):
    with TracerProvider().get_tracer("shop").start_as_current_span("checkout") as span:
        by_client = cluster.run("traced", {})
    assert int(by_client["trace_id"], 16) == span.get_span_context().trace_id

    parent = f"00-{'a' * 32}-{PARENT_ID}-01"
    with Celery(broker=cluster.broker_url, set_as_current=False) as app:
        message = {"workflow": "traced", "input": {}, "key": "by-broker"}
        queue = "tierline.submit"
        app.send_task(queue, kwargs=message, queue=queue, headers={"traceparent": parent})
    [listed] = eventually(lambda: cluster.client.tasks(key="by-broker"))
    assert cluster.client.task(listed["id"]).wait(60)["trace_id"] == "a" * 32

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACEPARENT", parent.replace("a" * 32, "b" * 32))
        assert cluster.run("traced", {})["trace_id"] == "b" * 32
        patch.setenv("TRACEPARENT", "00-garbage")
        assert cluster.run("traced", {})["state"] == "completed"


def test_odd_spans_fail_no_tool_and_its_own_model_calls_are_unpriced(cluster):
    task = cluster.run("odd", {})
    assert task["output"] == "short"
    assert {"chat", "at the epoch"} < {span["name"] for span in spans_of(cluster, task)}
    assert [(c["kind"], c["basis"]) for c in cluster.charges(task["id"])] == [("tool", "unpriced")]


def test_tasks_end_while_the_endpoint_hangs_and_their_spans_follow(cluster, server, collector):
    collector.is_awake.clear()
    collector.statuses = [503, 413]
    tasks = [cluster.run("traced", {}) for _ in range(3)]
    assert [task["state"] for task in tasks] == ["completed"] * 3
    assert not [span for span in collector.spans if span.trace_id.hex() == tasks[0]["trace_id"]]
    collector.is_awake.set()
    for task in tasks:
        assert len(exported(collector, task)) == len(spans_of(cluster, task))
    eventually(lambda: not cluster.sql("SELECT FROM tierline.span_outbox"))


def test_prompts_are_kept_on_request_and_go_only_where_residency_allows(cluster, server, collector):
    traces = cluster.config["traces"] | {"prompts": True}
    cluster.write("tierline.yaml", cluster.config | {"traces": traces})
    cluster.redeploy()
    public, personal = (cluster.run("traced", {}, data_class=name) for name in ("public", "pii"))
    content = {span["name"]: span["content"] for span in spans_of(cluster, personal)}
    assert json.loads(content["chat cheap"]["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "A private question"}]}
    ]
    assert content["execute_tool find_order"]["gen_ai.tool.call.result"] == '"found"'
    assert content["query"] == {"db.statement": "SELECT secret"}
    assert "A private question" in str(exported(collector, public))
    assert "A private question" not in str(exported(collector, personal))
    cluster.client.task(personal["id"]).erase()
    assert "private" not in str(spans_of(cluster, personal))
