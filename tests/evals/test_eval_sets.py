import pytest
import yaml

from tests.evals import flows
from tests.support.books import CHEAP_PRICE, api_tier
from tierline.base.errors import TierlineError
from tierline.config.evals import EvalGate
from tierline.evals.scores import Result, change_of, figures_of, gate_failures
from tierline.evals.sets import read_set
from tierline.project.project import Project


@pytest.fixture
def read(tmp_path):
    def read(content, **keys):
        (tmp_path / "set").write_text(content)
        config = {
            "workflows": [flows.__name__],
            "tiers": {"cheap": api_tier("small", CHEAP_PRICE)},
            "evals": {"one": {"workflow": "triage", "file": "set"} | keys},
        }
        (tmp_path / "tierline.yaml").write_text(yaml.safe_dump(config))
        project = Project(tmp_path)
        return read_set(project, "one", project.config.evals["one"])

    return read


def test_the_digest_follows_the_content_and_not_the_form(read):
    digest = read("text,expected\nx,A\ny,1\n").digest
    assert read("My cases\n\nID;Text;Expected\n7;y;1.0\n8;x; a\n").digest == digest
    assert read('{"text": "x", "expected": "a"}\n{"text": "y", "expected": 1}').digest == digest
    assert read("text,expected\nx,B\ny,1\n").digest != digest
    assert read("text,expected\nx,A\ny,1\ny,1\n").digest != digest
    assert read("text,expected\nx,A\ny,1\n", tools={"refund": "done"}).digest != digest


def test_a_column_of_numbers_is_read_as_it_is_spelt(read):
    frozen = read("text;expected\nx;1.200,5\ny;3,25\nz;007\n")
    assert [case.case["output"] for case in frozen.cases] == [["1200.5"], ["3.25"], ["007"]]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("text,label\nx,a\n", {}, "set:1: there is no column 'expected' among text, label"),
        ("text,expected\nx,a\ny,\n", {}, "set:3: it has no expected answer"),
        ("text,expected,Expected\nx,a,b\n", {}, "is there twice"),
        ("text,expected,tools\nx,a,{refund}\n", {}, "set:2: '{refund}' is not JSON"),
        ('{"text": 1, "expected": "a"}', {}, "set:1: the input does not fit"),
        ('{"text": "x", "expected": 1, "tools": [{"name": 1}]}', {}, "unknown key 'name'"),
        ("text\nx\n", {"output": "Text"}, "so it would see the answer"),
        ("text,expected\n", {}, "has no rows"),
        ("", {"workflow": "triag"}, "did you mean 'triage'"),
        ("", {"every": 1, "budget_usd": 1}, "write it as 6h or 1d"),
        ("", {"every": "1d"}, "give it a `budget_usd`"),
        ("", {"gate": {"min_accuracy": 90}}, "less than or equal to 1"),
    ],
)
def test_mistakes_are_named(read, content, keys, message):
    with pytest.raises(TierlineError) as raised:
        read(content, **keys)
    assert message in str(raised.value)


def test_latency_fails_a_gate_only_beyond_its_noise():
    def run(*times_ms):
        return [
            Result(key=str(n), name="", right=True, cost_usd=0, latency_ms=ms)
            for n, ms in enumerate(times_ms)
        ]

    def failures(after):
        gate = EvalGate(max_latency_rise=0.2, max_cost_rise=0)
        return gate_failures(gate, figures_of(after), change_of(run(100, 200, 300, 400), after))

    assert failures(run(100, 200, 300, 900)) == []
    assert failures(run(220, 330, 420, 530)) == ["latency rose 50.0%, more than 20.0%"]
