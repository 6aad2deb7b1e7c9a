"""Runs the examples of docs/learning.md and docs/floors.md."""

import json

import yaml

from tests.learning.tickets import TOPICS, teach, topic_of
from tests.stack.test_docs import blocks
from tests.support.school import School
from tierline.engines.registry import ConfigFile
from tierline_policies.routing.policy import Policy


def test_the_examples_do_what_the_pages_say(shared_servers, tmp_path, tickets):
    config, policy, gated = map(yaml.safe_load, blocks("docs/learning.md", "yaml"))
    ConfigFile.model_validate(config)
    for example in (gated, *map(yaml.safe_load, blocks("docs/floors.md", "yaml"))):
        Policy.model_validate(example)
    for name in ("examples.csv", "history.csv"):
        rows = [f"{tickets.text(topic)},{topic}" for topic in TOPICS * 10]
        (tmp_path / name).write_text("\n".join(["text,label", *rows]))
    with School(
        shared_servers, tmp_path, policy["rules"], topic_of, learning=config["learning"]
    ) as school:
        school.ask(tickets.make(), key="ticket-4711")
        school.outcome(**json.loads(*blocks("docs/floors.md", "json")))
        teach(school, tickets, 3)
        teach(school, tickets, 6)
        scripts = blocks("docs/floors.md", "sh") + blocks("docs/learning.md", "sh")
        done = [school.cli(*line.split()[1:]) for line in "".join(scripts).splitlines()]
    assert [result.exit_code for result in done] == [0] * 6
    assert "Labels: 1 census" in done[0].stdout
    assert "30 added" in done[1].stdout
    assert "0 steps added, 10 known" in done[2].stdout
    assert "back at version 1" in done[4].stdout
