"""A workflow or a policy changes while tasks are in flight."""

import pytest

from tests.support.cluster import eventually

TEMPLATE = """
@workflow(name="job", version={version})
def job_{version}(run, job: dict):
    first = run.ask("first", "{prompt} " + job["name"], max_output_tokens=20)
    run.call(latch, job["name"])
    run.ask("last", "last " + job["name"], max_output_tokens=20)
    return {version}
"""


def module(*versions_and_prompts):
    parts = [TEMPLATE.format(version=v, prompt=prompt) for v, prompt in versions_and_prompts]
    return "from flows import latch\nfrom tierline import workflow\n" + "".join(parts)


@pytest.fixture(scope="module")
def cluster(start_cluster):
    files = {"jobs.py": module((1, "old"))}
    return start_cluster(workflows=["jobs"], files=files, runner={"lease": "2s"})


def deploy(cluster, *versions_and_prompts):
    cluster.write("jobs.py", module(*versions_and_prompts))
    cluster.redeploy()


def edit(cluster, *versions_and_prompts):
    """With the same versions as before, the API need not start again."""
    cluster.write("jobs.py", module(*versions_and_prompts))
    cluster.restart_runner()


def start_job(cluster, name):
    handle = cluster.client.submit("job", {"name": name})
    eventually((cluster.folder / f"{name}.runs").exists)
    return handle


def test_a_change_with_no_new_version_fails_the_task_and_keeps_its_journal(cluster, server):
    handle = start_job(cluster, "edited")
    edit(cluster, (1, "new"))
    cluster.write("edited.open", "")
    assert "on replay step 'first' has other input than at first" in handle.wait(60)["error"]
    assert not server.asked("new edited")

    edit(cluster, (1, "old"))
    handle.retry()
    assert handle.result(60) == 1
    assert len(server.asked("old edited")) == 1


def test_a_task_keeps_the_workflow_and_policy_that_it_began_with(cluster, server):
    handle = start_job(cluster, "pinned")
    cluster.write("policy.yaml", {"name": "next", "rules": [{"route": ["cheap"]}]})
    deploy(cluster, (1, "old"), (2, "new"))
    cluster.write("pinned.open", "")
    cluster.write("later.open", "")
    later = cluster.run("job", {"name": "later"})
    assert (handle.result(60), later["output"]) == (1, 2)
    assert later["policy_version"].startswith("next@")
    assert [r["model"] for r in server.asked("last pinned") + server.asked("last later")] == [
        "strong",
        "cheap",
    ]


def test_a_started_task_waits_for_its_version_and_an_unstarted_one_moves_up(cluster, server):
    started = start_job(cluster, "started")
    cluster.kill("runner")
    unstarted = cluster.client.submit("job", {"name": "unstarted"})
    cluster.write("started.open", "")
    cluster.write("unstarted.open", "")
    deploy(cluster, (3, "newest"))
    assert unstarted.result(60) == 3
    assert eventually(lambda: started.get()["waiting_for"]) == "a runner that has version 2 of job"
    doctor = cluster.cli("doctor")
    assert doctor.returncode == 1
    assert "no runner has version 2 of 'job'" in doctor.stdout

    started.cancel()
    started.retry(fresh=True)
    assert started.result(60) == 3
    assert len(set((cluster.folder / "started.runs").read_text().split())) == 1
    assert "no runner has" not in cluster.cli("doctor").stdout
