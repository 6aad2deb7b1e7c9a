"""Runs the examples of docs/engineers/learning.md."""

import json

import yaml

from tests.learning.tickets import TOPICS, teach, topic_of
from tests.support import manual
from tests.support.learning_rig import LearningRig
from tierline.engines.registry import ConfigFile
from tierline_policies.routing.policy import Policy

PAGE = "engineers/learning"


def test_the_examples_do_what_the_pages_say(shared_servers, tmp_path, tickets):
    config, policy, floored, gated = map(yaml.safe_load, manual.blocks(PAGE, "yaml"))
    ConfigFile.model_validate(config)
    for example in (floored, gated):
        Policy.model_validate(example)
    for name in ("examples.csv", "history.csv"):
        rows = [f"{tickets.text(topic)},{topic}" for topic in TOPICS * 10]
        (tmp_path / name).write_text("\n".join(["text,label", *rows]))
    with LearningRig(
        shared_servers, tmp_path, policy["rules"], topic_of, learning=config["learning"]
    ) as rig:
        rig.ask(tickets.make(), key="ticket-4711")
        rig.outcome(**json.loads(*manual.blocks(PAGE, "json")))
        teach(rig, tickets, 3)
        teach(rig, tickets, 6)
        done = [rig.cli(*line) for line in manual.commands("".join(manual.blocks(PAGE, "sh")))]
    assert [result.exit_code for result in done] == [0] * 6
    assert "Labels: 1 census" in done[0].stdout
    assert "30 added" in done[1].stdout
    assert "0 steps added, 10 known" in done[2].stdout
    assert "back at version 1" in done[4].stdout
