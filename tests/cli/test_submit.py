"""`tierline submit`, against real processes."""

import json
import signal
import subprocess

import pytest
from click.testing import CliRunner

from tests.support.cluster import KEY, TIERLINE, Cluster, free_port, run_cli
from tests.support.model_server import ModelServer, last_text
from tierline.cli.main import cli

WORKFLOWS = """
from pydantic import BaseModel
from tierline import workflow

class Ticket(BaseModel):
    text: str
    quantity: int = 1

@workflow
def shout(run, ticket: Ticket):
    if ticket.text == "explode":
        raise RuntimeError("it blew up")
    if ticket.text == "hold":
        return run.human("approve", "Yes.", question="May I?")
    answer = run.ask("shout", ticket.text)
    run.resolve()
    return {"answer": answer, "quantity": ticket.quantity}
"""


@pytest.fixture(scope="module")
def cluster(shared_servers, tmp_path_factory):
    with ModelServer(lambda request: last_text(request).upper()) as server:
        config = {"workflows": ["flows"], "tiers": {"remote": server.tier()}}
        folder, rules = tmp_path_factory.mktemp("submit"), [{"route": ["remote"]}]
        with Cluster(shared_servers, folder, config, rules, {"flows.py": WORKFLOWS}) as cluster:
            yield cluster


@pytest.fixture
def submit(cluster, request):
    """Each test's tasks are kept apart by their feature."""

    def run(*arguments, **options):
        return cluster.cli("submit", "shout", *arguments, "--feature", request.node.name, **options)

    run.tasks = lambda: cluster.client.tasks(feature=request.node.name)
    return run


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_one_line(result, *parts):
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.strip().splitlines()
    for part in parts:
        assert part in line


def test_one_task_prints_its_id_and_its_key_gives_it_again(cluster, submit):
    first, second = (submit('{"text": "hi"}', "--key", "k1") for _ in range(2))
    assert (first.returncode, first.stdout) == (0, second.stdout)
    assert cluster.client.task(first.stdout.strip()).result(60)["answer"] == "HI"


def test_wait_prints_the_result(submit):
    result = submit('{"text": "olá", "quantity": 2}', "--wait")
    assert (result.returncode, json.loads(result.stdout)) == (0, {"answer": "OLÁ", "quantity": 2})


def test_wait_fails_with_its_task(submit):
    result = submit('{"text": "explode"}', "--wait")
    assert (result.returncode, result.stdout) == (1, "")
    assert "it blew up" in result.stderr.splitlines()[-1]


def test_a_file_runs_each_row_once_until_again_is_given(cluster, submit):
    cluster.write("twins.csv", 'text,quantity\nsame,1\nsame,1\n"two\nlines",3\n')
    result = submit("--file", "twins.csv", "--wait", "--json")
    assert result.returncode == 0
    assert [(task["line"], task["output"]) for task in json_lines(result.stdout)] == [
        (2, {"answer": "SAME", "quantity": 1}),
        (3, {"answer": "SAME", "quantity": 1}),
        (4, {"answer": "TWO\nLINES", "quantity": 3}),
    ]
    assert "3 completed; 3 resolved, for $0.000" in result.stderr
    assert "0 submitted, 3 already there, 0 refused." in submit("twins.csv").stdout
    assert len(submit.tasks()) == 3
    assert "3 submitted, 0 already there" in submit("twins.csv", "--again").stdout
    assert len(submit.tasks()) == 6


def test_bad_rows_are_named_and_the_mended_file_adds_only_those(cluster, submit):
    path = cluster.folder / "bad.csv"
    path.write_bytes(b'text,quantity\n"a\nb",1\n"open,2\nc,2.5\nd\xc3\xa9,4,5\n\xff,6\nfine,7\n')
    result = submit("--file", "bad.csv")
    assert result.returncode == 1
    assert "2 submitted, 0 already there, 4 refused." in result.stdout
    named = [line.split(": ", 1) for line in result.stderr.splitlines() if "bad.csv" in line]
    assert [place for place, _ in named] == ["bad.csv:4", "bad.csv:5", "bad.csv:6", "bad.csv:7"]
    assert "quantity: should be a valid integer" in named[1][1]

    path.write_bytes(b'text,quantity\n"a\nb",1\n\nopen,2\nc,3\nd,4\ne,6\nfine,7\n')
    result = submit("--file", "bad.csv")
    assert (result.returncode, result.stdout[:41]) == (
        0,
        "4 submitted, 2 already there, 0 refused. ",
    )
    assert len(submit.tasks()) == 6


def test_json_lines_on_stdin_report_bad_rows_and_failed_tasks(submit):
    rows = ['{"text": "a"}', "{oops", '{"text": "\\ud800"}', "[1]", '{"text": "explode"}']
    result = submit("--file", "-", "--wait", input="\n".join(rows))
    assert result.returncode == 1
    assert "2 submitted, 0 already there, 3 refused." in result.stdout
    assert "1 completed, 1 failed; 1 resolved" in result.stdout
    named = dict(line.split(": ", 1) for line in result.stderr.splitlines() if line[:2] == "-:")
    assert list(named) == ["-:2", "-:3", "-:4", "-:5"]
    assert "it blew up" in named["-:5"]


def test_a_task_that_waits_is_named_and_hides_no_failure(cluster):
    cluster.write("held.csv", "id,text\nheld,hold\nbroken,explode\n")
    flags = ("--key-column", "id", "--tenant", "patient", "--wait")
    with subprocess.Popen(
        [*TIERLINE, "submit", "shout", "held.csv", *flags],
        cwd=cluster.folder,
        env=cluster.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job would pass on that it ignores Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as batch:
        try:
            named = (line for line in batch.stderr if line.startswith("held.csv"))
            assert "waits for approve; see `tierline show" in next(named)
            assert "it blew up" in next(named)
            batch.send_signal(signal.SIGINT)
            said, complained = batch.communicate(timeout=60)
        finally:
            batch.kill()
    assert said.startswith("2 submitted") and "What was submitted goes on" in complained

    def command(*arguments):
        env = {"TIERLINE_URL": cluster.url, "TIERLINE_KEY": KEY}
        return CliRunner().invoke(cli, arguments, env=env).output

    [question] = cluster.client.questions(tenant="patient")
    assert f"May I?\n          tierline answer {question['id']}" in command("show", "held")
    [broken] = cluster.client.tasks(key="broken")
    assert f"tierline retry {broken['id']}" in command("show", "broken")
    assert " held " in command("list", "--tenant", "patient")
    assert command("retry", "--all-failed", "--tenant", "patient") == f"Queued {broken['id']}\n"
    cluster.client.submit("shout", {"text": "hi"}, key="held", tenant="another")
    assert "several tenants have a task with key 'held'" in command("cancel", "held")


def test_a_wrong_route_or_body_is_told_its_fix(cluster):
    for path, status in {"/v1/workflows": 404, "/v1/outcomes": 405}.items():
        answer = cluster.http.get(path)
        assert answer.status_code == status
        assert answer.json()["error"] == f"there is no route GET '{path}'; /openapi.json lists them"
    for path, key in {"signals/go": "value", "retry": "fresh"}.items():
        assert key in cluster.http.post(f"/v1/tasks/any/{path}", json="hi").json()["error"]


def test_a_failed_task_alone_fails_the_command(submit):
    result = submit("-", "--wait", input="text\nexplode\n")
    assert (result.returncode, "0 refused" in result.stdout) == (1, True)


def test_columns_give_keys_and_tenants(submit):
    content = "id,customer,text\nT1,acme,a\nT1,zeta,b\nT1,acme,changed\n"
    result = submit("-", "--key-column", "id", "--tenant-column", "customer", input=content)
    assert result.returncode == 1
    assert "-:4: key 'T1' already belongs to task" in result.stderr
    assert {(t["key"], t["tenant"]) for t in submit.tasks()} == {("T1", "acme"), ("T1", "zeta")}


def test_a_dry_run_submits_nothing(submit):
    result = submit("-", "--dry-run", input="Text;Quantity\nhi;1 200\nho;1.200\n")
    assert json_lines(result.stdout) == [{"input": {"text": "hi", "quantity": 1200}}]
    assert (result.returncode, result.stderr[:22]) == (1, "-:3: quantity: '1.200'")
    assert submit.tasks() == []


@pytest.mark.parametrize(
    ("flag", "value", "says"),
    [("--budget-usd", "lots", "budget_usd: "), ("--data-class", "secret", "data class 'secret'")],
)
def test_a_wrong_flag_is_said_once_and_not_for_each_row(submit, flag, value, says):
    assert_one_line(submit("-", flag, value, input="text\na\nb\nc\n"), says)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["shuot", "{}"], "did you mean 'shout'?"),
        (["shuot", "--file", "any.csv"], "did you mean 'shout'?"),
        (["shout", '{"txt": "hi"}'], "'text' is missing; add it"),
        (["shout", "hello"], "INPUT is not JSON"),
        (["shout", '{"text": "a", "quantity": NaN}'], "NaN is not a finite number"),
        (["shout", "absent.csv"], "cannot read absent.csv: No such file or directory"),
        (["shout"], "give either an INPUT"),
        (["shout", "any.csv", "--key", "k"], "use --key-column"),
    ],
)
def test_a_mistake_gets_one_line(cluster, arguments, says):
    assert_one_line(cluster.cli("submit", *arguments), says)


def test_with_the_api_down_it_says_how_to_start_it(cluster):
    url = f"http://127.0.0.1:{free_port()}"
    env = cluster.env | {"TIERLINE_URL": url}
    result = run_cli("submit", "shout", "{}", cwd=cluster.folder, env=env)
    assert_one_line(result, f"cannot reach Tierline at {url}", "tierline up")
