import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from tests.support import manual

ROOT = Path(__file__).parents[2]


def validator(name):
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("name", ["config", "policy"])
def test_the_published_copy_is_current(desk, name):
    file = f"schemas/{name}.schema.json"
    assert desk.run("schema", name) == (ROOT / file).read_text(), "run scripts/write-reference"


def test_the_docs_and_templates_are_valid(desk):
    config, policy = validator("config"), validator("policy")
    least = yaml.safe_load((desk.folder / "tierline.yaml").read_text())
    files = [*ROOT.glob("controller/**/*.yaml"), *ROOT.glob("policies/**/*.yaml")]
    texts = [file.read_text() for file in files]
    texts += [example for _, example in manual.every_block("yaml")]
    # An editor checks a date as the text that it is in JSON.
    examples = [json.loads(json.dumps(yaml.safe_load(text), default=str)) for text in texts]
    policies = [example for example in examples if "rules" in example]
    configs = [e for e in examples if set(map(str, e)) & set(config.schema["properties"])]
    assert len(policies) > 5 and len(configs) > 3
    for example in policies:
        policy.validate({"name": "excerpt"} | example)
    for example in configs:
        config.validate(least | example)


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("workflows: support", True),
        ("runner: {lease: 6s, step_timeout: 1.5}", True),
        ("budgets: [{per: day, usd: 0.5}, {per: month, usd: '500'}]", True),
        ("runner: {lease: soon}", False),
        ("runner: {thread: 4}", False),
        ("workflows: []", False),
        ("budgets: [{per: day, usd: -1}]", False),
        ("budget: []", False),
    ],
)
def test_configs_as_people_write_them(desk, text, is_valid):
    least = yaml.safe_load((desk.folder / "tierline.yaml").read_text())
    assert validator("config").is_valid(least | yaml.safe_load(text)) == is_valid


@pytest.mark.parametrize(
    ("rule", "is_valid"),
    [
        ("{when: {step: a, budget_left_usd: {max: 0.5}}, route: local}", True),
        ("{when: {steps: a}, route: local}", False),
        ("{when: {turn: {most: 2}}, route: local}", False),
        ("{route: local, min_confidence: 80}", False),
    ],
)
def test_rules_as_people_write_them(rule, is_valid):
    assert validator("policy").is_valid({"name": "p", "rules": [yaml.safe_load(rule)]}) == is_valid
