"""What users may send, by each way in, to processes whose memory is capped."""

import base64
import gzip
import json
import os
import re
import socket
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest
from celery import Celery
from click.testing import CliRunner

from tests.support.cluster import KEY, eventually
from tierline import InvalidRequest
from tierline.api.export_size import MAX_SPANS
from tierline.base.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_DIGITS, MAX_VALUES
from tierline.cli.tasks.submit import submit as submit_command
from tierline.dashboard.sessions import Session
from tierline.tables.source import MAX_FILE_BYTES, MAX_LINES

pytestmark = pytest.mark.timeout(90)

ODD_VALUES = [
    r'"a\u0000b"',
    r'"\ud800"',
    r'{"\udfff\u0000": 1}',
    "NaN",
    "-Infinity",
    "1e999",
    '"1e999999999999999999999"',
    '"1e-999999999"',
    '"9999-12-31T23:59:59-23:59"',
    "9" * MAX_DIGITS,
    "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1),
]


def nested(depth):
    return "[" * depth + "]" * depth


def submit(cluster, written, **options):
    body = f'{{"workflow": "echo", "input": {written}}}'
    return cluster.http.post("/v1/tasks", content=body, **options)


def parked(cluster, workflow):
    task = cluster.client.submit(workflow, "draft")
    eventually(lambda: task.get(steps=False)["state"] == "waiting")
    return task


def field(number, content):
    size, prefix = len(content), bytearray([number << 3 | 2])
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return bytes(prefix) + bytes([size]) + content


@pytest.mark.parametrize(
    ("written", "status", "cause"),
    [
        pytest.param(lambda: nested(MAX_DEPTH), 422, "over 100 levels", id="deep"),
        pytest.param(lambda: nested(8_000_000), 422, "1,000,000 values", id="very deep"),
        pytest.param(lambda: f"[{'{},' * 5_000_000}0]", 422, "1,000,000 values", id="wide"),
        pytest.param(lambda: "9" * 5000, 422, "400 digits", id="long number"),
        pytest.param(lambda: f'"{"a" * MAX_BODY_BYTES}"', 413, "16 MiB", id="large"),
    ],
)
def test_a_body_past_a_limit_is_refused_and_the_limit_is_named(cluster, written, status, cause):
    refusal = submit(cluster, written())
    assert (refusal.status_code, cause in refusal.json()["error"]) == (status, True), refusal.text


def test_what_is_within_the_limits_comes_back_unchanged(cluster):
    text = "[{," * MAX_VALUES + "9" * 5000 + '\\"\x00'
    for value in (json.loads(nested(MAX_DEPTH - 1)), text, 10**MAX_DIGITS - 1):
        assert cluster.run("echo", value)["output"] == value


def test_an_endless_a_packed_and_a_binary_body_are_refused(cluster):
    pieces = (b" " * 2**20 for _ in range(40))
    assert cluster.http.post("/v1/tasks", content=pieces).status_code == 413
    assert submit(cluster, "1", headers={"Content-Encoding": "gzip"}).status_code == 415
    assert "UTF-8" in cluster.http.post("/v1/tasks", content=b'{"a": "\xff"}').json()["error"]
    typo = cluster.http.post("/v1/tasks", json={"workflow": "echo", "input": 1, "k" * 10**6: 1})
    assert typo.status_code == 422 and len(typo.text) < 500


def start_upload(cluster, path, declared_bytes, sent_bytes):
    connection = socket.create_connection(("127.0.0.1", cluster.port), timeout=30)
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
    connection.sendall(f"{head}Content-Length: {declared_bytes}\r\n\r\n".encode())
    connection.sendall(b" " * sent_bytes)
    return connection


@pytest.mark.parametrize("path", ["/v1/tasks", "/v1/traces", "/sign-in"])
def test_a_declared_size_is_refused_before_the_body_is_sent(cluster, path):
    with start_upload(cluster, path, 10**12, 0) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_stalled_uploads_hold_bounded_memory_and_keep_no_small_form_out(cluster):
    def sign_in(key):
        return cluster.http.post("/sign-in", data={"key": key})

    with ExitStack() as stalled:
        for _ in range(4):
            upload = start_upload(cluster, "/sign-in", MAX_BODY_BYTES, MAX_BODY_BYTES - 1)
            stalled.enter_context(upload)
        # A refusal may fall on an upload instead, which frees its share.
        for _ in range(40):
            if (refusal := sign_in("k" * 2**20)).status_code == 429:
                break
            stalled.enter_context(start_upload(cluster, "/sign-in", 2**20, 2**20 - 1))
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
        assert sign_in("wrong").status_code == 401
    eventually(lambda: sign_in("k" * 2**20).status_code == 401)


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        ("json", lambda: b'{"resourceSpans": [' + b"{}," * 20_000_000 + b"{}]}", "fields"),
        ("x-protobuf", lambda: field(1, field(2, b"\x12\x00" * 30_000_000)), "spans"),
        ("x-protobuf", lambda: field(1, field(2, b"\x12\x00" * (MAX_SPANS + 1))), "spans"),
    ],
)
def test_a_small_export_that_unpacks_to_millions_of_parts_is_refused(cluster, kind, body, cause):
    headers = {"Content-Type": f"application/{kind}", "Content-Encoding": "gzip"}
    refusal = cluster.http.post("/v1/traces", content=gzip.compress(body(), 1), headers=headers)
    assert refusal.status_code == 413
    assert f"{cause}; send smaller batches".encode() in refusal.content


def test_no_odd_value_in_any_field_gives_a_500_or_a_stuck_task(cluster):
    listening, asking = parked(cluster, "listen"), parked(cluster, "consult")
    [question] = cluster.client.questions(task_id=asking.id)
    spec = cluster.http.get("/openapi.json").json()["components"]["schemas"]
    outcome = {"task_id": listening.id, "event": "resolved", "step": "news"}
    routes = [
        ("/v1/tasks", "Submission", {"workflow": "echo", "input": 1}),
        ("/v1/outcomes", "OutcomeRecord", outcome),
        (f"/v1/tasks/{listening.id}/signals/other", "SignalBody", {"value": 1}),
        (f"/v1/tasks/{listening.id}/retry", "RetryOptions", {}),
        (f"/v1/questions/{question['id']}/answer", "Answer", {"value": "Yes."}),
    ]
    failures = []
    for path, model, sound in routes:
        for name in [*spec[model]["properties"], "\ud800\x00"]:
            for written in ODD_VALUES:
                body = json.dumps(sound | {name: "ODD"}).replace('"ODD"', written)
                try:
                    answer = cluster.http.post(path, content=body)
                except httpx2.TransportError as error:
                    answer = httpx2.Response(599, text=str(error))
                if answer.status_code >= 500:
                    failures.append((path, name, written[:30], answer.text))
    assert failures == []
    with pytest.raises(InvalidRequest, match="too long"):
        listening.signal("".join(chr(0x20000 + n * 37) for n in range(1000)), 1)
    listening.signal("news", {"a\x00": "b\x00"})
    assert listening.result(timeout=60) == {"a\x00": "b\x00"}
    assert asking.wait(timeout=60)["state"] == "completed"
    eventually(lambda: not cluster.client.tasks(state="queued", workflow="echo"))
    assert not cluster.client.tasks(state="failed", workflow="echo")
    for page in (f"/v1/tasks/{listening.id}", f"/tasks/{listening.id}", "/tasks?tenant=%00%ED%A0"):
        assert cluster.http.get(page).status_code == 200


def test_no_odd_value_in_a_form_gives_a_500(cluster):
    task = cluster.client.submit("consult", {"notes": [1]})
    [question] = eventually(lambda: cluster.client.questions(task_id=task.id))
    page = f"/inbox/{question['id']}"
    actions = set(re.findall('name="action" value="(.*?)"', cluster.http.get(page).text))
    assert actions
    for written in ["1e999", "NaN", r'"\ud800"', nested(300), nested(90_000), "9" * 5000]:
        form = {"token": Session(None, KEY).form_token, "value-0": written, "minutes": ""}
        for action in actions - {"approve"}:
            assert cluster.http.post(page, data=form | {"action": action}).status_code == 422
    assert "over 4 MiB" in cluster.http.post(page, data={"value-0": "a" * 5 * 2**20}).text
    assert task.get()["state"] == "waiting"
    task.erase(cancel=True)
    for verb, body in {"approve": {}, "answer": {"value": 1}}.items():
        late = cluster.http.post(f"/v1/questions/{question['id']}/{verb}", json=body)
        assert late.status_code == 409


def test_an_odd_broker_message_is_kept_with_its_reason_and_the_next_is_taken(cluster):
    inputs = {
        "levels deep": json.loads(nested(300)),
        "16 MiB": "a" * MAX_BODY_BYTES,
        "400 digits": 10**500,
        "not valid JSON": float("nan"),
        "does not fit": "\ud800",
    }
    with Celery(broker=cluster.broker_url, set_as_current=False) as producer:
        # Too deep for Celery itself to read, so it is spliced into a message that it wrote.
        producer.send_task("tierline.submit", kwargs={}, queue="unread")
        envelope = json.loads(cluster.redis.rpop("unread"))
        envelope["body"] = base64.b64encode(f"[[], {nested(10**5)}, {{}}]".encode()).decode()
        cluster.redis.lpush("tierline.submit", json.dumps(envelope))
        bare = json.dumps({"workflow": "echo", "key": "send_task"})
        cluster.redis.lpush("tierline.submit", "hello", "[]", b"\xff", bare)
        producer.send_task("echo", kwargs={"key": "no Celery task 'echo'"}, queue="tierline.submit")
        for key, value in (inputs | {"sound": "a\x00"}).items():
            message = {"workflow": "echo", "input": value, "key": key}
            producer.send_task("tierline.submit", kwargs=message, queue="tierline.submit")
    query = "SELECT coalesce(key, 'cannot be read') AS key, reason FROM tierline.refused_messages"
    eventually(lambda: len(cluster.sql(query)) == len(inputs) + 6)
    assert [row for row in cluster.sql(query) if row["key"] not in row["reason"]] == []
    [task] = eventually(lambda: cluster.client.tasks(key="sound"))
    assert cluster.client.task(task["id"]).result(timeout=60) == "a\x00"


def test_a_task_stops_at_its_limit_of_steps_whatever_it_catches(cluster, model):
    most = cluster.config["limits"]["steps_per_task"]
    assert cluster.run("loop", most)["output"] == most
    endless = cluster.run("loop", 10**12)
    assert "limits.steps_per_task" in endless["error"]
    assert len(endless["steps"]) == most
    model.reset()
    assert f"past {most} steps" in cluster.run("spread", most)["error"]
    assert model.requests == []


def test_a_file_or_a_pipe_past_a_limit_is_refused_unparsed(cluster, tmp_path, monkeypatch):
    with (tmp_path / "large.csv").open("wb") as large:
        large.truncate(MAX_FILE_BYTES + 1)
    (tmp_path / "long.csv").write_text("a\n" * (MAX_LINES + 1))
    with (
        zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED, True, 1) as workbook,
        workbook.open("xl/sharedStrings.xml", "w") as part,
    ):
        for _ in range((MAX_FILE_BYTES >> 20) + 1):
            part.write(bytes(2**20))
    monkeypatch.setenv("TIERLINE_URL", cluster.url)
    monkeypatch.setenv("TIERLINE_KEY", KEY)
    causes = {"large.csv": "is over 256 MiB", "long.csv": "lines", "bomb.xlsx": "unpacks to over"}
    for name, cause in causes.items():
        done = CliRunner().invoke(submit_command, ["echo", "--file", str(tmp_path / name)])
        assert cause in str(done.exception)
    piped = CliRunner().invoke(submit_command, ["echo", "--file", "-"], "a\n" * (MAX_LINES + 1))
    assert "lines" in str(piped.exception)


@pytest.mark.timeout(900)
def test_schemathesis_finds_no_500_and_no_answer_that_the_spec_lacks(cluster, tmp_path):
    # Completed, so that no retry can give it a feed that never ends.
    task = parked(cluster, "consult")
    [question] = cluster.client.questions(task_id=task.id)
    cluster.client.approve(question["id"])
    task.result(timeout=60)
    (tmp_path / "schemathesis.toml").write_text(
        f"""
        [parameters]
        "path.task_id" = "{task.id}"
        "path.question_id" = "{question["id"]}"
        "path.name" = "echo"
        "body.workflow" = "echo"
        """
    )
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,"
        "response_headers_conformance,response_schema_conformance"
    )
    found = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{cluster.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {KEY}", "--checks", checks),
            *("--phases", os.environ.get("PHASES", "fuzzing"), "--max-redirects", "0"),
            *("--max-examples", os.environ.get("EXAMPLES", "8"), "--generation-deterministic"),
            *("--no-shrink", "--suppress-health-check", "all", "--no-color"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    print(found.stdout, found.stderr)
    assert found.returncode == 0
    assert "Traceback" not in cluster.log("api")
