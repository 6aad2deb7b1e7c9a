import json
import threading
from unittest.mock import Mock

import pytest

from tests.evals import flows
from tests.support.books import Books
from tierline.cli import evals as eval_command
from tierline.project.policies import load_policy
from tierline.steps.execution import Execution
from tierline.steps.step import Parked, WorkflowFault
from tierline.tasks.journal import PostgresJournal
from tierline.wire.model import EngineError, Load, ModelAnswer, Timing, ToolCall, Usage
from tierline.workflows.execute import execute

TICKETS = "id,text,expected\n" + "".join(f"t{n},a secret{n},A\n" for n in range(10))


class _Engine:
    """Answers with a ticket's first letter, unless it is told to err on that ticket."""

    def __init__(self, errs_on):
        self._errs_on = errs_on

    def load(self):
        return Load()

    def call(self, request, *, attempt_id, timeout_s):
        last = request.messages[-1]
        rest = {"usage": Usage(input_tokens=10, output_tokens=5), "timing": Timing(inference_ms=36)}
        if "usage" in self._errs_on:
            del rest["usage"]
        if "all" in self._errs_on:
            raise EngineError("connection", "it is down", retryable=True)
        if "busy" in self._errs_on and last["content"].endswith("1"):
            raise EngineError("rate_limited", "too many requests")
        if last["role"] == "tool":
            return ModelAnswer(text=last["content"], **rest)
        if request.tools:
            calls = [
                ToolCall(id=o, name="refund", arguments=json.dumps({"order": o})) for o in "12"
            ]
            return ModelAnswer(text="", tool_calls=calls, **rest)
        letter = "b" if last["content"][-1] in self._errs_on else last["content"][0]
        return ModelAnswer(text=json.dumps({"value": letter}), **rest)


class Evals(Books):
    def __init__(self, servers, folder):
        super().__init__(servers, folder, [{"route": ["frontier"]}], workflows=[flows.__name__])
        self.errs_on = {"cheap": [], "frontier": []}
        self.leases.renew([])
        self.define()

    def define(self, content=TICKETS, file="set.csv", workflow="triage", **keys):
        (self.folder / file).write_text(content)
        self.configure(evals={"tickets": {"workflow": workflow, "file": file, **keys}})

    def run_queued(self):
        engines = {name: _Engine(self.errs_on.get(name, [])) for name in self.config.tiers}
        while lease := self.leases.claim():
            journal = PostgresJournal(self.database, lease, self.config, threading.Event())
            policy = load_policy(self.database, lease.policy_version)
            execution = Execution(
                lease.task, self.config, policy, engines, journal, **self.hooks(lease)
            )
            try:
                flow = self.project.catalog.newest(lease.task.workflow)
                journal.complete(execute(flow, execution))
            except Parked:
                journal.park()
            except (Exception, WorkflowFault) as error:
                journal.fail(error)

    def eval(self, *flags, status=0):
        done = self.cli("eval", "--json", *flags)
        assert done.exit_code == status, done.output
        return json.loads(done.stdout)["runs"]


@pytest.fixture
def evals(shared_servers, tmp_path, monkeypatch):
    """The command's pauses are when its tasks run."""
    with Evals(shared_servers, tmp_path) as books:
        monkeypatch.setenv("TIERLINE_BROKER_URL", "unused")
        monkeypatch.setattr(eval_command, "Broker", Mock())
        monkeypatch.setattr(eval_command, "time", Mock(sleep=lambda seconds: books.run_queued()))
        yield books
