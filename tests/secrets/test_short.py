"""A short secret is hidden too, without spoiling the words around it."""

import pytest

from tests.engines.calls import ask, engine_for
from tests.support.model_server import ModelServer, refusal
from tierline import ToolError, workflow
from tierline.base import secrets as secrecy
from tierline.testing import run_workflow
from tierline.wire.model import EngineError


@pytest.fixture
def with_password(monkeypatch):
    monkeypatch.setattr(secrecy, "_spellings", ())
    return lambda password: secrecy.note_password_in(f"postgresql://me:{password}@db/books")


@pytest.mark.parametrize("password", ["hunter2", "swordfish", "s3cr3t!", "20240607"])
def test_it_is_hidden_wherever_it_stands_alone(with_password, password):
    with_password(password)
    span = {"attributes": {"args": [f"-p {password}", f"'{password}'", f"x{password}1"]}}
    assert secrecy.hide_within(span)["attributes"]["args"] == [
        "-p [secret]",
        "'[secret]'",
        f"x{password}1",
    ]

    def connect():
        raise ConnectionError(f"{password} was refused")

    with pytest.raises(ToolError, match=r"ConnectionError: \[secret\] was refused"):
        run_workflow(workflow(lambda run, _: run.call(connect)), {})


@pytest.mark.parametrize("password", ["postgres", "tierline", "secret", "up", "123456"])
@pytest.mark.parametrize(
    "place",
    ["redis://:{}@host", "host=db password={} port=1", "{{'api_key': '{}'}}", "Bearer {}"],
)
def test_a_common_word_is_hidden_only_where_it_is_given_as_a_secret(with_password, password, place):
    with_password(password)
    rest = "; run `tierline up` for postgres at 12:00:00.123456 with a secret"
    assert secrecy.hide_known(place.format(password) + rest) == place.format("[secret]") + rest


def test_an_answer_that_happens_to_hold_a_short_key_stays_as_it_is():
    with ModelServer(lambda request: "See task-12345.") as server:
        assert ask(engine_for(server, "sk-1234")).text == "See task-12345."


def test_a_refusal_loses_the_tiers_key_however_short():
    with (
        ModelServer(lambda request: refusal(401, "482913 is wrong")) as server,
        pytest.raises(EngineError, match=r"\[secret\] is wrong"),
    ):
        ask(engine_for(server, "482913"))
