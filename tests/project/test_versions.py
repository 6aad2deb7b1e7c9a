import json

import pytest

from tierline.project.policies import activate_policy, current_version
from tierline.project.project import Project
from tierline.server.startup import publish


@pytest.fixture
def in_force(desk, database):
    """Gives the name in force, which a start must leave as it is."""
    desk.policy("b.yaml", {"route": ["frontier"]})
    desk.policy("c.yaml", {"route": ["local", "frontier"]})

    def look():
        version = current_version(database)
        publish(database, Project())
        assert current_version(database) == version
        return version.partition("@")[0]

    return look


def test_each_rollback_goes_further_back_and_no_start_undoes_it(desk, database, in_force):
    publish(database, Project())
    desk.run("policy", "apply", "b.yaml", "--note", "cheaper")
    assert "already in force" in desk.run("policy", "apply", "b.yaml")
    desk.run("policy", "apply", "c.yaml")
    assert in_force() == "c"
    for expected in ("b", "policy"):
        desk.run("policy", "rollback")
        assert in_force() == expected
    assert "no earlier version" in desk.run("policy", "rollback", status=1)
    desk.run("policy", "rollback", "c")
    assert in_force() == "c"
    history = json.loads(desk.run("policy", "history", "--json"))
    assert [(row["version"][0], row["source"], row["note"]) for row in history] == [
        ("c", "rollback", None),
        ("p", "rollback", None),
        ("b", "rollback", None),
        ("c", "apply", None),
        ("b", "apply", "cheaper"),
        ("p", "start", None),
    ]
    assert f"{history[0]['version']} (in force)" in desk.run("policy", "history")


def test_an_apply_before_the_first_start_stands(desk, in_force):
    desk.run("policy", "apply", "all-frontier")
    assert in_force() == "all-frontier"


@pytest.mark.parametrize("is_copied_later", [False, True])
def test_a_rollback_of_the_configs_own_file_stands(desk, database, in_force, is_copied_later):
    publish(database, Project())
    if is_copied_later:
        desk.run("policy", "apply", "b.yaml")
    desk.write("policy.yaml", (desk.folder / "b.yaml").read_text())
    if not is_copied_later:
        desk.run("policy", "apply")
    desk.run("policy", "rollback")
    assert in_force() == "policy"


def test_an_edited_file_takes_over_at_the_next_start(desk, database, in_force):
    desk.run("policy", "apply", "b.yaml")
    desk.write("policy.yaml", (desk.folder / "c.yaml").read_text())
    publish(database, Project())
    assert in_force() == "c"


def test_a_start_ends_a_switch_that_the_demo_left_behind(desk, database, in_force):
    publish(database, Project())
    activate_policy(database, Project().load_policy(desk.folder / "b.yaml"))
    assert current_version(database).startswith("b@")
    publish(database, Project())
    assert in_force() == "policy"


def test_findings_need_force_and_an_unknown_tier_is_never_applied(desk, database, in_force):
    desk.policy("gap.yaml", {"when": {"tools": True}, "route": "local"})
    desk.policy("typo.yaml", {"route": "gpu"})
    assert "gap.yaml:3: no rule covers" in desk.run("policy", "apply", "gap.yaml", status=1)
    desk.run("policy", "apply", "typo.yaml", "--force", status=1)
    assert current_version(database) is None
    desk.run("policy", "apply", "gap.yaml", "--force")
    assert in_force() == "gap"


def test_no_rollback_to_a_tier_that_is_gone(desk, in_force):
    desk.run("policy", "apply", "b.yaml")
    desk.run("policy", "apply")
    desk.configure(tiers={"local": desk.tier("onprem")})
    assert "names tier 'frontier'" in desk.run("policy", "rollback", status=1)
    assert in_force() == "policy"


def test_show_and_diff_go_by_meaning(desk, in_force):
    version = json.loads(desk.run("policy", "apply", "default", "--json"))["version"]
    desk.write("copy.yaml", desk.run("policy", "show", version.partition("@")[2]))
    assert f"both are {version}" in desk.run("policy", "diff", "copy.yaml")
    assert "+name: policy" in desk.run("policy", "diff")
    assert desk.run("policy", "diff", "b.yaml", "c.yaml").splitlines()[-2:] == [
        "-  - route: [frontier]",
        "+  - route: [local, frontier]",
    ]


def test_bad_input_gets_one_line(desk, database):
    for command, words in {
        "show": "no policy is in force yet",
        "show nope@12345678": "there is no version",
        "diff a.yaml b.yaml": "there is no file a.yaml",
        "apply defualt": "one of: default",
        "rollback": "no earlier version",
        "explain tenant": "write KEY=VALUE",
        "explain input_token=5": "did you mean 'input_tokens'?",
        "explain input_tokens=many": "give a whole number from 0",
        "explain time_left_ms=nan": "give a number, or none",
        "explain images=1": "true or false",
        "explain queue_depth.gpu=1": "is not a fact",
        "explain data_class=phi": "not under `residency`",
        "explain workflow=triag": "did you mean 'triage'?",
        "explain --step reply": "write step=reply",
        "explain --task 12": "no task has the id",
        "explain --task 12 step=a": "not both",
    }.items():
        [line] = desk.run("policy", *command.split(), status=1).splitlines()
        assert words in line
