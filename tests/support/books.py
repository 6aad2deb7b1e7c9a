"""A database whose tasks run in this process: the real step loop and SQL, and scripted tiers."""

import json
import os
import threading
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psycopg
import yaml
from click.testing import CliRunner
from psycopg.rows import dict_row

from tests.support.cluster import migrated_database
from tests.support.model_server import PRICE
from tierline import Run, tool, workflow
from tierline.cli.main import cli
from tierline.db.database import Database
from tierline.evals.effects import effects_for
from tierline.learning.acceptance import acceptance_for
from tierline.learning.learners import Standing
from tierline.ledger.outcomes import OutcomeRecord, record_outcome
from tierline.project.project import Project
from tierline.server.startup import publish
from tierline.steps.execution import Execution
from tierline.steps.step import Parked
from tierline.tasks.journal import PostgresJournal
from tierline.tasks.leases import Leases
from tierline.tasks.submissions import Submission, submit
from tierline.wire.model import Load, ModelAnswer, Timing, Usage
from tierline.workflows.execute import execute

CHEAP_PRICE = {"input_usd_per_mtok": "0.1", "output_usd_per_mtok": "0.4"}
RULES = [
    {"when": {"step": "hard"}, "route": ["frontier"], "repairs": 0},
    {"route": ["cheap", "frontier"], "repairs": 0},
]


@tool(cost_usd="0.001")
def look_up(number: int) -> int:
    return number


def _follow(run: Run, script: dict):
    """`steps` are `ask`s, tools and questions; `returns` names the step whose answer is given."""
    answers = {}
    for step in script.get("steps", []):
        if "tool" in step:
            run.call(look_up, step["tool"])
        elif "approve" in step:
            run.human("approve", answers[step["approve"]])
        else:
            answers[step["name"]] = run.ask(
                step["name"],
                json.dumps(step),
                # So that what is held for the call covers the tokens that are scripted.
                system="x" * min(step["tokens"][0], 4000),
                max_output_tokens=999,
                check=lambda text: text != "bad",
            )
    if script.get("resolved") is not None:
        run.resolve(script["resolved"], value_usd=script.get("value_usd"))
    return answers.get(script.get("returns"))


scripted = workflow(name="scripted")(_follow)
hurried = workflow(
    name="hurried",
    latency_budget={
        "total": "6s",
        "first_token": "1s",
        "network": "1.2s",
        "hops": 3,
        "hop": "500ms",
        "target": "90%",
    },
)(_follow)
quiet = workflow(name="quiet", resolved_after="3d")(_follow)


def ask(name, tokens=(1000, 100), rejected_by=(), **more):
    """A model step. `more` may hold `cached`, `work_ms`, `timing`, `reported_usd`, `has_usage`."""
    return {"name": name, "tokens": list(tokens), "rejected_by": list(rejected_by), **more}


def api_tier(model, price, **overrides):
    address = {"base_url": f"http://{model}.invalid/v1"}
    return {"engine": "openai", "model": model, "price": price} | address | overrides


class _Engine:
    def __init__(self, name, during_calls):
        self._name = name
        self._during_calls = during_calls

    def load(self):
        return Load()

    def call(self, request, *, attempt_id, timeout_s):
        self._during_calls()
        if request.output_schema:
            usage = Usage(input_tokens=100, output_tokens=10)
            return ModelAnswer(text='{"reason": "Fine.", "accept": true}', usage=usage)
        step = json.loads(request.messages[-1]["content"])
        input_tokens, output_tokens = step["tokens"]
        usage = Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cached_input_tokens=step.get("cached", 0),
            reported_usd=step.get("reported_usd"),
        )
        return ModelAnswer(
            text="bad" if self._name in step["rejected_by"] else f"The answer to {step['name']}.",
            usage=usage if step.get("has_usage", True) else None,
            timing=Timing(**step.get("timing", {"inference_ms": step.get("work_ms", 0)})),
        )


class _NothingLearned:
    def standing(self, learner, setup):
        return Standing()

    def keep(self, *example):
        pass

    keep_strong_answer = keep


class Books:
    def __init__(self, servers, folder: Path, rules=RULES, **config):
        self.folder = folder
        self.during_calls = lambda: None
        self.database_url = migrated_database(servers)
        self.database = Database(self.database_url, check_connections=False)
        self._connection = psycopg.connect(self.database_url, autocommit=True, row_factory=dict_row)
        (folder / "policy.yaml").write_text(yaml.safe_dump({"name": "test", "rules": rules}))
        self.learners = _NothingLearned()
        self._written = {
            "workflows": [__name__],
            "tiers": {"cheap": api_tier("small", CHEAP_PRICE), "frontier": api_tier("big", PRICE)},
            "human_usd_per_hour": 30,
        }
        self.configure(**config)
        self.leases = Leases(self.database, "books", self.project.catalog.versions(), 600)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._connection.close()
        self.database.close()

    def configure(self, **changes):
        """As a restart on a changed config would."""
        self._written |= changes
        (self.folder / "tierline.yaml").write_text(yaml.safe_dump(self._written))
        self.project = Project(self.folder)
        self.config = self.project.config
        publish(self.database, self.project)

    def submit(self, *steps, workflow="scripted", at=None, script=None, **options):
        """`at` moves the task's submission to another time."""
        given = Submission(workflow=workflow, input={"steps": steps, **(script or {})}, **options)
        task_id = submit(self.database, self.project, given).id
        if at:
            self.sql("UPDATE tierline.tasks SET submitted_at = %s WHERE id = %s", at, task_id)
        return task_id

    def run(self, *steps, resolved=True, value_usd=None, returns=None, **options):
        script = {"resolved": resolved, "value_usd": value_usd, "returns": returns}
        task_id = self.submit(*steps, script=script, **options)
        self.run_queued()
        return task_id

    def hooks(self, lease):
        """As a runner's."""
        return {"acceptance": partial(acceptance_for, self.learners), "effects": effects_for(lease)}

    def run_queued(self):
        engines = {name: _Engine(name, self.during_calls) for name in self.config.tiers}
        while lease := self.leases.claim():
            journal = PostgresJournal(self.database, lease, self.config, threading.Event())
            execution = Execution(
                lease.task, self.config, self.project.policy, engines, journal, **self.hooks(lease)
            )
            try:
                flow = self.project.catalog.newest(lease.task.workflow)
                journal.complete(execute(flow, execution))
            except Parked:
                journal.park()
            except Exception as error:
                journal.fail(error)

    def outcome(self, task_id=None, **fields):
        return record_outcome(self.database, self.config, OutcomeRecord(task_id=task_id, **fields))

    def cli(self, *arguments):
        """A click Result, with `stdout`, `stderr` and `exit_code`."""
        with chdir(self.folder), patch.dict(os.environ, TIERLINE_DATABASE_URL=self.database_url):
            return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)

    def report(self, *flags):
        done = self.cli("report", "--json", *flags)
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout)

    def sql(self, query, *parameters):
        cursor = self._connection.execute(query, parameters or None)
        return None if cursor.description is None else cursor.fetchall()

    def value(self, query, *parameters):
        return next(iter(self.sql(query, *parameters)[0].values()))

    def task(self, task_id):
        return self.sql("SELECT * FROM finance.tasks WHERE task_id = %s", task_id)[0]
