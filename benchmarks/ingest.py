"""Times outside agents' spans through the real OTLP route, beside a plain COPY of the same spans.

    python -m benchmarks.ingest [--spans N] [--senders N]

Each trace has 12 spans: a root with a key, an agent that repeats its calls' usage, and four rounds
of a model call and its HTTP request, with two tools between. Half of the calls are priced as a tier
and half from the catalogue. Requests are protobuf with 512 spans, the SDK's default, so some traces
are split over two. The senders, the API and Postgres share the machine, and the API folds as usual.
"""

import argparse
import json
import os
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import psutil
import psycopg
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.books import api_tier
from tests.support.cluster import Cluster, eventually, throwaway_servers
from tests.support.model_server import PRICE
from tierline.ingest.delivery import Delivery
from tierline.ingest.otlp_protobuf import read_protobuf
from tierline.ingest.rows import moment
from tierline.traces.otlp_request import _pairs

SPANS_PER_TRACE = 12
SPANS_PER_REQUEST = 512
WARM_UP_REQUESTS = 3
# Dollars for a million tokens in and out. The second is the catalogue's.
RATES = {"big": (2, 8), "gpt-4o-mini": (Decimal("0.15"), Decimal("0.6"))}


def one_trace(number, chance):
    """Its spans in the order in which they end, and what it costs."""
    trace_id, start_ns = chance.randbytes(16), time.time_ns() - 60 * 10**9
    root, agent = chance.randbytes(8), chance.randbytes(8)
    spans, usd, all_read = [], 0, 0

    def add(name, parent, from_ms, to_ms, attributes, span_id=None):
        spans.append(
            {
                "trace_id": trace_id,
                "span_id": span_id or chance.randbytes(8),
                "parent_span_id": parent,
                "name": name,
                "start_time_unix_nano": start_ns + from_ms * 10**6,
                "end_time_unix_nano": start_ns + to_ms * 10**6,
                "attributes": _pairs(attributes),
            }
        )

    for turn, model in enumerate([*RATES] * 2):
        call, read = chance.randbytes(8), chance.randint(200, 4000)
        began, ended = turn * 2000, turn * 2000 + chance.randint(300, 1500)
        http = {"http.request.method": "POST", "http.response.status_code": 200}
        add("POST", call, began + 1, ended - 1, http | {"server.address": "api.openai.com"})
        said = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": model,
            "gen_ai.response.model": model,
            "gen_ai.response.id": f"chatcmpl-{call.hex()}",
            "gen_ai.usage.input_tokens": read,
            "gen_ai.usage.output_tokens": 50,
            "gen_ai.input.messages": "Where is my order? " * 25,
        }
        add(f"chat {model}", agent, began, ended, said, call)
        usd += Decimal(read * RATES[model][0] + 50 * RATES[model][1]) / 10**6
        all_read += read
        if turn < 2:
            tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "look_up"}
            add("execute_tool look_up", agent, ended, ended + 100, tool)
    usage = {"gen_ai.usage.input_tokens": all_read, "gen_ai.usage.output_tokens": 200}
    add("agent", root, 0, 8000, {"gen_ai.operation.name": "invoke_agent"} | usage, agent)
    labels = {"tierline.task.key": f"ticket-{number}", "tierline.tenant": f"tenant-{number % 20}"}
    add("ticket", b"", 0, 8010, labels, root)
    return spans, usd


def make_requests(traces):
    chance, waiting, bodies, usd = random.Random(1), [], [], 0
    for number in range(traces):
        spans, cost_usd = one_trace(number, chance)
        waiting += spans
        usd += cost_usd
        while len(waiting) >= SPANS_PER_REQUEST or (waiting and number == traces - 1):
            request = ExportTraceServiceRequest()
            resource = {"attributes": _pairs({"service.name": "desk"})}
            of_resource = request.resource_spans.add(resource=resource)
            of_resource.scope_spans.add(scope={"name": "agent"}, spans=waiting[:SPANS_PER_REQUEST])
            bodies.append(request.SerializeToString())
            del waiting[:SPANS_PER_REQUEST]
    return bodies, usd


def copy_s(api, bodies):
    """Into a table with the indexes of `spans`, a commit a request. Only the COPY is timed."""
    api.sql("CREATE TABLE copied (LIKE tierline.spans INCLUDING ALL)")
    columns = "trace_id, span_id, parent_span_id, name, kind, status, started_at, ended_at"
    took_s = 0
    with psycopg.connect(api.database_url, autocommit=True) as connection:
        for body in bodies:
            read_protobuf(body, delivery := Delivery())
            rows = []
            for span in delivery.spans:
                span.attributes.pop("gen_ai.input.messages", None)
                times = moment(span.start_us), moment(span.end_us)
                rows.append((*span[:6], *times, json.dumps(span.attributes)))
            began_s = time.perf_counter()
            with connection.cursor().copy(
                f"COPY copied ({columns}, attributes) FROM STDIN"
            ) as copy:
                for row in rows:
                    copy.write_row(row)
            took_s += time.perf_counter() - began_s
    return took_s


def measure(api, bodies, senders):
    process = psutil.Process(api.processes["api"].pid)
    memory_mib, lock = [], threading.Lock()

    def send(body):
        headers = {"Content-Type": "application/x-protobuf"}
        response = api.http.post("/v1/traces", content=body, headers=headers)
        assert (response.status_code, response.content) == (200, b""), response.content
        with lock:
            memory_mib.append(process.memory_info().rss >> 20)

    for body in bodies[:WARM_UP_REQUESTS]:
        send(body)
    # As with real exporters, each sends its own traces, one request after another.
    timed = bodies[WARM_UP_REQUESTS:]
    shares = [
        timed[len(timed) * i // senders : len(timed) * (i + 1) // senders] for i in range(senders)
    ]
    began_s, began_cpu_s = time.perf_counter(), sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(senders) as pool:
        list(pool.map(lambda own: list(map(send, own)), shares))
    committed_s = time.perf_counter() - began_s
    cpu_s = sum(process.cpu_times()[:2]) - began_cpu_s
    eventually(lambda: not api.sql("SELECT 1 FROM tierline.changes LIMIT 1"), 600)
    folded_s = time.perf_counter() - began_s
    quarters = [memory_mib[len(memory_mib) * part // 4 - 1] for part in (1, 2, 3, 4)]
    return committed_s, folded_s, cpu_s, quarters


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--spans", type=int, default=120_000)
    parser.add_argument("--senders", type=int, default=4)
    options = parser.parse_args()
    traces = options.spans // SPANS_PER_TRACE
    bodies, usd = make_requests(traces)
    spans = traces * SPANS_PER_TRACE
    timed = spans - WARM_UP_REQUESTS * SPANS_PER_REQUEST
    with (
        tempfile.TemporaryDirectory() as folder,
        throwaway_servers(Path(folder) / ".tierline") as servers,
    ):
        api = Cluster(servers, Path(folder), {"tiers": {"frontier": api_tier("big", PRICE)}})
        try:
            api.start_api()
            api.wait_until_healthy()
            assert api.value("SHOW fsync") == api.value("SHOW synchronous_commit") == "on"
            committed_s, folded_s, cpu_s, memory_mib = measure(api, bodies, options.senders)
            books = (
                "SELECT sum(tasks) AS n, sum(cost_usd) AS usd FROM finance.cost_per_resolved_task"
            )
            assert api.sql(books) == [{"n": traces, "usd": usd}]
            assert api.value("SELECT count(*) FROM tierline.spans") == spans
            copied = spans / copy_s(api, bodies)
        finally:
            api.__exit__()
    rate = timed / committed_s
    print(
        f"{spans:,} spans, {traces * 4:,} of them priced, on {len(os.sched_getaffinity(0))} cores"
    )
    print(f"committed         {rate:,.0f} spans a second")
    print(f"and all folded    {timed / folded_s:,.0f} spans a second")
    print(f"plain COPY        {copied:,.0f} spans a second, {copied / rate:.1f} times as fast")
    print(f"the API's CPU     {cpu_s / timed * 1e6:.0f} us a span")
    print(f"the API's memory  {', '.join(map(str, memory_mib))} MiB after each quarter")


if __name__ == "__main__":
    main()
