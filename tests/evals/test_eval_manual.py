"""The manual's examples: in process, and the CI recipe on services that it starts itself."""

import json
import re
from pathlib import Path

import yaml

from tests.evals import flows
from tests.support import manual
from tests.support.cluster import run_cli
from tests.support.model_server import ModelServer
from tierline.local.servers import discard


def blocks(language):
    return manual.blocks("engineers/trying-changes", language, "Run an eval")


def test_the_examples_run(evals):
    [settings] = yaml.safe_load(blocks("yaml")[0])["evals"].values()
    content = re.sub(r"(?m)^(\w+),.*,(b|d)\w+$", r"\1,\2,\2", blocks("csv")[0]).replace(",d", ",a")
    evals.define(content, **settings | {"tools": json.loads(blocks("json")[0])})
    printed = [evals.cli(*command) for command in manual.commands(blocks("sh")[0])]
    assert [done.exit_code for done in printed] == [0] * 5
    assert "3/3" in printed[3].stdout


def test_the_ci_job_starts_its_own_services_and_catches_a_regression(evals, tmp_path_factory):
    save, check = manual.commands(blocks("sh")[1])
    evals.define(gate={"max_drop": 0})
    assert evals.cli(*(word for word in save if word != "--up")).exit_code == 0

    job = tmp_path_factory.mktemp("job")
    for file in (*evals.folder.glob("*.*"), Path(flows.__file__)):
        (job / file.name).write_text(file.read_text())
    with ModelServer(lambda request: "b" if "secret3" in str(request) else "a") as server:
        config = yaml.safe_load((job / "tierline.yaml").read_text())
        config |= {"workflows": ["flows"], "tiers": {"frontier": server.tier()}}
        (job / "tierline.yaml").write_text(yaml.safe_dump(config))
        try:
            done = run_cli(*check, cwd=job)
        finally:
            discard(job / ".tierline")
    assert (done.returncode, "broke: t3\n" in done.stdout) == (1, True), done.stdout + done.stderr
    assert len(server.requests) == 10
