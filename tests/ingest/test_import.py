"""`tierline traces import`."""

import base64
import gzip
import json
from decimal import Decimal

import pytest

from tests.ingest.spans import Trace, as_protobuf, as_request, task_of


def imported(books, *arguments):
    done = books.cli("traces", "import", "--json", *arguments)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


# Added up from each file's innermost model spans, at the providers' list prices.
@pytest.mark.parametrize(
    ("name", "calls", "tokens", "usd"),
    [
        ("any_agent_openai.otlp.json", 3, (269 + 359 + 392, 16 + 14 + 46), "0.0001248"),
        ("otlp_spec_example.json", 0, (0, 0), "0"),
        ("rag_earnings_agent.json", 1, (629, 19), "0.000343"),
        ("tempo_export_with_batches.json", 2, (2256 + 2392, 13 + 116), "0.0020656"),
    ],
)
def test_files_that_tools_saved(books, public_data, name, calls, tokens, usd):
    totals = imported(books, public_data / "traces" / name)
    assert (totals["tasks"], totals["calls"], totals["unpriced"]) == (1, calls, [])
    assert (totals["input_tokens"], totals["output_tokens"]) == tokens
    assert Decimal(totals["cost_usd"]) == Decimal(usd)
    assert imported(books, public_data / "traces" / name) == totals | {"new_spans": 0}
    assert books.value("SELECT min(controller_ms) FROM finance.task_latency") >= 0


def _json(spans, spell=str):
    ids = ("traceId", "spanId", "parentSpanId")
    spelled = [span | {name: spell(span[name]) for name in ids if span[name]} for span in spans]
    return json.dumps(as_request(spelled)).encode()


def _with_length(spans):
    message = as_protobuf(spans).SerializeToString()
    return len(message).to_bytes(4) + message


FORMS = {
    "upper-case hex": lambda spans: b"\n" + _json(spans, str.upper),
    "base64": lambda spans: _json(spans, lambda i: base64.b64encode(bytes.fromhex(i)).decode()),
    "decimal": lambda spans: _json(spans, lambda i: str(int(i, 16))),
    "array": lambda spans: json.dumps([as_request([span]) for span in spans]).encode(),
    "lines": lambda spans: b"\r\n".join([b'{"resourceLogs": []}', *(_json([s]) for s in spans)]),
    "tempo": lambda spans: (
        _json(spans)
        .replace(b"resourceSpans", b"batches")
        .replace(b"scopeSpans", b"instrumentationLibrarySpans")
    ),
    "utf-16": lambda spans: _json(spans).decode().encode("utf-16"),
    "gzip": lambda spans: gzip.compress(_json(spans)),
    "protobuf": lambda spans: as_protobuf(spans).SerializeToString(),
    "protobuf with lengths": lambda spans: b"".join(_with_length([span]) for span in spans),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_task(books, tmp_path, form):
    trace = Trace(f"{list(FORMS).index(form):a>32x}", **{"tierline.feature": "own"})
    agent = trace.agent(ms=(0, 2000), tokens=(1010, 101))
    trace.chat(agent)
    trace.chat(agent, (1000, 2000), (10, 1), "our-own")
    (tmp_path / "saved").write_bytes(FORMS[form](trace.spans))
    totals = imported(books, tmp_path / "saved", "--tenant", "acme", "--feature", "given")
    assert (totals["calls"], totals["input_tokens"], totals["cost_usd"]) == (2, 1010, "0.0028")
    assert totals["unpriced"] == [{"model": "our-own", "calls": 1, "why": "no price"}]
    task = task_of(books, trace.id)
    assert (task["tenant"], task["feature"], task["workflow"]) == ("acme", "own", "desk")


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "no spans"),
        (b"a,b\n1,2\n", "neither JSON nor"),
        (b'{"data": [{"spans": []}]}', "no `resourceSpans`"),
        (b'{"resourceSpans": [', "line 1, column 20"),
        (gzip.compress(b"{}")[:-5], "not whole gzip"),
    ],
)
def test_a_bad_file_is_named_and_spoils_no_other(books, tmp_path, content, why):
    (tmp_path / "bad").write_bytes(content)
    (tmp_path / "good").write_bytes(_json([Trace().chat()]))
    done = books.cli("traces", "import", tmp_path / "bad", tmp_path / "good")
    assert done.exit_code == 1
    assert f"{tmp_path / 'bad'}: " in done.stderr and why in done.stderr
    assert "1,000 in (0 cached), 100 out" in done.stdout
