"""Each parser of our own reads back what was written, and refuses all else by its own error.

EXAMPLES=5000 looks further.
"""

import csv
import io
import json
import math
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tierline import ConfigError, InvalidRequest
from tierline.api.export_size import _count_protobuf
from tierline.base import limits
from tierline.base.durations import to_seconds
from tierline.config.yaml_file import MAX_YAML_BYTES, YamlFile
from tierline.dashboard.sessions import local_path
from tierline.engines.http_errors import classify
from tierline.engines.openai.server_load import _samples
from tierline.engines.registry import ConfigFile
from tierline.ingest.delivery import Delivery
from tierline.ingest.otlp_json import json_documents, read_request
from tierline.ingest.otlp_protobuf import read_protobuf
from tierline.planning.inputs import GROUPS, read_inputs
from tierline.steps.tier_call import content_of
from tierline.tables.dates import read_moment, read_month
from tierline.tables.json_rows import read_json_rows
from tierline.tables.layout import read_csv
from tierline.tables.numbers import bare_amount, plain_number
from tierline.tables.sheet import Column, read_sheet
from tierline.tables.table import TableOptions
from tierline.tables.text import decode
from tierline.traces.tracer import new_root
from tierline.wire.chat_stream import Completion
from tierline.wire.confidence import ConfidenceMeter
from tierline.wire.model import Timing
from tierline.wire.sse import sse_data
from tierline.workflows.output import OutputType
from tierline_policies.lint.given_facts import fact_names, read_value
from tierline_policies.routing.answers import comparable
from tierline_policies.routing.policy import Policy

ODD = ["\x00", "\ud800", "\u2028", "²", "٣", "NaN", "-inf", "1e999", "9" * 500]


def texts(*words):
    """Strings of a format's own words and odd ones, which go deeper than random letters do."""
    word = st.sampled_from([*words, *ODD, " ", "0", "1", "12", "31", "2026"])
    return st.lists(word | st.sampled_from(words) | st.text(max_size=2), max_size=12).map("".join)


ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.sampled_from([*ODD, 2**63, 10**399, [], {}]),
    st.text(max_size=5),
)
SOUND_JSON = st.recursive(
    st.none() | st.integers() | st.floats(-1e9, 1e9) | st.text('ab"\\[]{},\n\u2028é', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


def spoiled(sound):
    """The document with up to three of its parts replaced by something odd."""

    def spoil(changes):
        document = json.loads(json.dumps(sound))
        for (*way, last), atom in sorted(changes, key=lambda change: -len(change[0])):
            holder = document
            for key in way:
                holder = holder[key]
            holder[last] = atom
        return document

    places = st.sampled_from(list(places_in(sound))[1:])
    return st.lists(st.tuples(places, ATOMS), min_size=1, max_size=3).map(spoil)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "given"


@given(st.integers(0, 30_000), texts("ms", "s", "m", "h", "d", ".", "-") | ATOMS)
def test_durations(count, odd):
    assert to_seconds(f"{count}d") == to_seconds(f"{count * 24} h") == count * 86_400
    assert to_seconds(f"{count}ms") == pytest.approx(count / 1000)
    with suppress(ValueError):
        assert timedelta(seconds=to_seconds(odd)) >= timedelta(0)


@given(st.decimals(-(10**9), 10**9, places=2), texts("$", "USD", "€", "(", ")", ",", ".", "-", "e"))
def test_money(amount, odd):
    written = f"(${-amount:,})" if amount < 0 else f"${abs(amount):,}"
    assert Decimal(plain_number(bare_amount(written), None, ";")) == amount
    german = f"{amount:,} USD".translate(str.maketrans(",.", ".,"))
    assert Decimal(plain_number(bare_amount(german), "comma", ";")) == amount
    with suppress(ValueError):
        assert isinstance(plain_number(bare_amount(odd), None, ","), str)


@given(
    st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)),
    st.integers(-720, 840),
    texts("/", "-", ":", "T", "Z", "+", "mar", "pm", "GMT", "0001", "9999", "1700000000"),
)
def test_dates(moment, offset_minutes, odd):
    aware = moment.replace(tzinfo=timezone(timedelta(minutes=offset_minutes)))
    assert read_moment(aware.isoformat(), None) == aware
    assert read_moment(f"{moment:%d/%m/%Y}", "dmy") == moment.date()
    assert read_moment(f"{moment:%b %d, %Y %I:%M %p}", None) == moment.replace(
        second=0, microsecond=0
    )
    assert read_month(f"{moment:%B %Y}", None) == moment.date().replace(day=1)
    for read in (read_moment, read_month):
        try:
            assert isinstance(read(odd, None), date)
        except ValueError as error:
            assert ";" in str(error), "it names no fix"


CELLS = st.text('ab,;"\n\t|é ', min_size=1, max_size=6).filter(lambda cell: cell == cell.strip())


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_csv_is_read_as_it_was_written(rows, delimiter, encoding):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("text", "note"), *rows])
    table = read_csv(decode(text.getvalue().encode(encoding))[0], ["text", "note"])
    assert [row.value for row in table.rows] == [{"text": a, "note": b} for a, b in rows]


@given(st.lists(st.dictionaries(st.just("a"), SOUND_JSON), min_size=1, max_size=3), st.booleans())
def test_json_rows_are_read_as_they_were_written(rows, is_array):
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    decoded, _ = decode((json.dumps(rows, indent=1) if is_array else lines).encode())
    assert [row.value for row in read_json_rows(decoded, rows_are_arrays=False)] == rows


KINDS = ("text", "number", "money", "moment", "month", "json")
TABLE_WORDS = texts(",", ",", ";", '"', "\n", "\r", "{", "[", "$", "-", "/", ".", "total")


@given(
    st.tuples(TABLE_WORDS, TABLE_WORDS).map(lambda both: "{},cost\n{}".format(*both))
    | TABLE_WORDS.map("cost\n{}".format)
    | ATOMS.map(lambda atom: json.dumps({"cost": atom}))
    | st.binary(max_size=40),
    st.sampled_from(KINDS),
)
def test_any_file_gives_rows_or_a_refusal(file, content, kind):
    file.write_bytes(content if type(content) is bytes else content.encode(errors="surrogatepass"))
    with suppress(InvalidRequest):
        sheet = read_sheet(file, [Column("cost", kind, required=True)], TableOptions())
        assert sheet.rows or sheet.problems
        for row in sheet.rows if kind in ("number", "money") else ():
            assert row.values["cost"].is_finite()


@given(st.lists(SOUND_JSON, max_size=4), st.sampled_from(["\n", "\r\n"]), st.integers(1, 40))
def test_events_are_the_same_however_the_stream_is_cut(values, ending, size):
    lines = [f": ping{ending}data: {json.dumps(value, ensure_ascii=False)}" for value in values]
    whole = (ending * 2).join(lines).encode()
    pieces = [whole[start : start + size] for start in range(0, len(whole), size)]
    assert [json.loads(data) for data in sse_data(pieces)] == values


@given(st.text(max_size=20), st.integers(1, 5))
def test_text_is_the_same_however_it_is_chunked(text, size):
    halves, completion = text.encode("utf-16-le"), Completion()
    for start in range(0, len(halves), 2 * size):
        content = halves[start : start + 2 * size].decode("utf-16-le", "surrogatepass")
        completion.add(json.dumps({"choices": [{"delta": {"content": content}}]}).encode())
    assert completion.answer(Timing()).text == text


CALL = {"index": 0, "id": "c1", "function": {"name": "f", "arguments": "{}"}}
LOGPROBS = {"content": [{"token": "a", "logprob": -1, "top_logprobs": []}]}
CHOICE = {"delta": {"content": "a", "refusal": "", "tool_calls": [CALL]}, "logprobs": LOGPROBS}
CHUNK = {
    "model": "m",
    "service_tier": "flex",
    "choices": [CHOICE | {"finish_reason": "stop"}],
    "usage": {
        **{"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6, "cost": 0.1},
        "prompt_tokens_details": {"cached_tokens": 1},
    },
    "metrics": {"queue_time_ms": 1, "generation_time_ms": 2},
}


@given(st.lists(spoiled(CHUNK), min_size=1, max_size=3))
def test_any_chunks_give_an_answer_that_can_be_stored(chunks):
    completion = Completion(ConfidenceMeter(expects_json=False))
    with suppress(ValueError):
        for chunk in chunks:
            completion.add(json.dumps(chunk).encode())
    answer = completion.answer(Timing())
    json.dumps([content_of(answer), answer.weights], ensure_ascii=False, allow_nan=False).encode()
    assert 0 <= completion.server_queue_ms + (completion.server_work_ms or 0) < math.inf
    assert 0 <= (answer.confidence or 0) <= 1
    figures = [each for _, each in answer.usage or () if isinstance(each, int | Decimal)]
    assert all(0 <= figure < 2**31 for figure in figures)


@given(
    st.integers(300, 599),
    spoiled({"error": {"message": "no", "code": 429}}),
    st.sampled_from(["retry-after", "retry-after-ms"]),
    texts(".", "Wed, 21 Oct ", "2099", " 07:28:00", " GMT", " +"),
)
def test_refusals_and_retry_after(status, body, header, written):
    error = classify(status, body, {header: written}, Timing(), None)
    assert len(str(error).encode()) < 1500
    assert error.retry_after_s is None or error.retry_after_s > 0


@given(SOUND_JSON, texts("```", "json", "{", "}", '"value"', ":", "[", "]", '"', "\n"))
def test_answers_in_and_out_of_fences(value, odd):
    wanted, written = OutputType(list), json.dumps({"value": [value]})
    assert wanted.parse(written) == wanted.parse(f"```json\n{written}\n```") == [value]
    assert comparable(written) == comparable(f"```json\n{written}\n```")
    if wanted.verdict_on(odd, None).reason is None:
        json.dumps(wanted.parse(odd), allow_nan=False)
    assert isinstance(comparable(odd), str)


@given(SOUND_JSON, st.integers(limits.MAX_DEPTH - 4, limits.MAX_DEPTH + 1))
def test_depth_is_found_without_parsing(value, wrappings):
    def depth_of(part):
        inside = list(part.values()) if isinstance(part, dict) else part
        return 1 + max(map(depth_of, inside), default=0) if isinstance(inside, list) else 0

    problem = limits.shape_problem("[" * wrappings + json.dumps(value) + "]" * wrappings)
    assert (problem is not None) == (wrappings + depth_of(value) > limits.MAX_DEPTH)


VALUES = [{"intValue": "1"}, {"doubleValue": 1.5}, {"boolValue": True}, {"stringValue": "a"}]
SPAN = {
    **{"traceId": "ab" * 16, "spanId": "cd" * 8, "name": "chat", "kind": 3, "status": {"code": 1}},
    **{"startTimeUnixNano": str(17 * 10**17), "endTimeUnixNano": str(17 * 10**17 + 5)},
    "attributes": [{"key": "k", "value": {"arrayValue": {"values": VALUES}}}],
}
EXPORT = {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {}, "spans": [SPAN]}]}]}


@given(spoiled(EXPORT).map(json.dumps).map(str.encode) | st.binary(max_size=20))
def test_otlp_json(body):
    delivery = Delivery()
    with suppress(InvalidRequest):
        for document in json_documents(body):
            read_request(document, delivery)
    for span in delivery.spans:
        assert (len(bytes.fromhex(span.trace_id)), len(bytes.fromhex(span.span_id))) == (16, 8)
        assert 0 < span.start_us <= span.end_us < 2**63


@given(st.dictionaries(st.text(max_size=5), st.text(max_size=200), max_size=4), st.data())
def test_otlp_protobuf(attributes, data):
    export = TracesData()
    span = export.resource_spans.add().scope_spans.add().spans.add()
    span.trace_id, span.span_id, span.start_time_unix_nano = b"t" * 16, b"s" * 8, 17 * 10**17
    for key, text in attributes.items():
        span.attributes.add(key=f"k{key}").value.string_value = text
    body = bytearray(export.SerializeToString())
    read_protobuf(bytes(body), delivery := Delivery())
    assert delivery.spans[0].attributes == {f"k{key}": text for key, text in attributes.items()}
    assert _count_protobuf(bytes(body)) == 6 + 4 * len(attributes)
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    assert _count_protobuf(bytes(body)) <= len(body)
    with suppress(InvalidRequest):
        read_protobuf(bytes(body), Delivery())


@given(st.integers(1, 2**128 - 1), texts("00", "-", "ab" * 16, "cd" * 8, "=", ",", "k"))
def test_traceparent(trace_id, odd):
    root = new_root(f"00-{trace_id:032x}-{'cd' * 8}-01", odd)
    assert (root["trace_id"], root["parent_span_id"]) == (f"{trace_id:032x}", "cd" * 8)
    assert (root["trace_state"] or "").isprintable()
    assert len(bytes.fromhex(new_root(odd, odd)["trace_id"])) == 16


@given(st.lists(st.tuples(st.text('a"\\}{ \n', max_size=5), st.floats(1e-9, 1e9)), max_size=4))
def test_prometheus_text(series):
    lines = [f"queue{{model={json.dumps(label)}}} {amount!r} 17" for label, amount in series]
    page = "\n".join(["# HELP queue 1", "queue_total 5", "queue NaN", "queue 1e999", *lines])
    assert _samples(page, "queue") == [amount for _, amount in series]


TIER = {"engine": "openai", "model": "m", "base_url": "http://127.0.0.1/v1", "timeout": "5s"}
CONFIG = {
    "timezone": "UTC",
    "tiers": {"a": TIER | {"price": {"input_usd_per_mtok": 1, "output_usd_per_mtok": 2}}},
    "budgets": [{"per": "day", "usd": 5, "alert_at": [0.5]}],
    "human_usd_per_hour": 30,
    "retention": {"content": "30d"},
    "limits": {"queued_tasks": 5, "requests_per_second": 5},
}
POLICY = {"name": "p", "rules": [{"when": {"input_tokens": {"max": 5}}, "route": ["a"]}]}
YAML_WORDS = ("a: ", "\n", "- ", "&x ", "*x", "<<: ", "[", "]", "{", "}", "? ", '"', "\\U", "!!")


@given(
    (spoiled(CONFIG) | spoiled(POLICY)).map(yaml.safe_dump)
    | texts(*YAML_WORDS, "!!int ", "!!bool ", "!!timestamp ", "!!set ").map("tiers: {}".format)
)
@example("a: !!bool maybe")
@example("a: !!timestamp x")
@example("a: &x [*x]")
def test_any_yaml_gives_a_config_or_one_line(file, text):
    file.write_bytes(text.encode(errors="surrogatepass"))
    try:
        YamlFile(file).parse(Policy if "rules" in text else ConfigFile)
    except ConfigError as error:
        assert str(file) in str(error)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("level", ["a{n}: &a{n} [{uses}]", "a{n}: &a{n} {{<<: [{uses}]}}"])
def test_an_alias_bomb_is_refused_and_ordinary_aliases_are_not(file, level):
    levels = [level.format(n=n, uses=", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 7)]
    file.write_text("\n".join(["a0: &a0 {k: v}", *levels[:3]]))
    YamlFile(file)
    file.write_text("\n".join(["a0: &a0 {k: v}", *levels]))
    with pytest.raises(ConfigError, match="over 200,000 values"):
        YamlFile(file)
    file.write_text("#" * (MAX_YAML_BYTES + 1))
    with pytest.raises(ConfigError, match="over 1 MiB"):
        YamlFile(file)


@given(
    st.sampled_from(fact_names(["local"])),
    st.sampled_from([each.name for group in GROUPS.values() for each in group]),
    texts("true", "none", ".", ",", "%", "$", "-", "e", "s"),
)
def test_typed_facts_and_planning_inputs(fact, field, odd):
    with suppress(ValueError):
        json.dumps(read_value(fact, odd), allow_nan=False)
    with suppress(InvalidRequest):
        json.dumps(dict(read_inputs({field: odd}).numbers), allow_nan=False)


@given(texts("/", "/", "\\", "[", "?", "@", "\t", "http:", "a"))
def test_a_sign_in_leads_to_no_other_site(wanted):
    path = local_path(wanted)
    assert path.startswith("/") and not path.startswith(("//", "/\\")) and path.isprintable()
