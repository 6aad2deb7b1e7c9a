"""The HTTP routes."""

import logging
from importlib.metadata import version
from typing import Annotated, TypeVar

from fastapi import BackgroundTasks, Depends, FastAPI, Header, Query, Request
from fastapi.security import HTTPBearer
from starlette.responses import Response, StreamingResponse

from tierline.api.events import EventStreams
from tierline.api.guard import METRICS_PATH, RequestGuard
from tierline.api.otlp import receive_traces
from tierline.api.responses import handle_errors, reply
from tierline.api.rights import (
    Eraser,
    MetricsReader,
    OutcomeRecorder,
    Submitter,
    TaskReader,
    require_declared_rights,
)
from tierline.api.spec import describe_answers
from tierline.auth.keys import Keyring
from tierline.auth.rights import Caller
from tierline.base.errors import InvalidRequest, NotFound, Unavailable
from tierline.base.validation import Strict
from tierline.config.model import Config
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.ledger.outcomes import OutcomeRecord, record_outcome
from tierline.metrics.scrape import CONTENT_TYPE, Scraper
from tierline.project.project import Project
from tierline.retention import erasure
from tierline.tasks import control as task_control
from tierline.tasks import reading as tasks
from tierline.tasks import signals, submissions
from tierline.tasks.control import RetryOptions, require_own_task
from tierline.tasks.health import find_obstacles
from tierline.tasks.submissions import Backlog

log = logging.getLogger(__name__)

_Asked = TypeVar("_Asked", bound=Strict)
# An index entry is at most about 2,700 bytes.
_LONGEST_SIGNAL_NAME_BYTES = 2000


def _confined(asked: _Asked, caller: Caller) -> _Asked:
    """With the key's tenant as its own. Raises Forbidden if it names another."""
    return asked.model_copy(update={"tenant": caller.tenant_for(vars(asked)["tenant"])})


def _public_obstacles(config: Config, database: Database, broker: Broker) -> list[str]:
    """`GET /healthz` needs no key, so it names no server's address."""

    def without_address(obstacle: str) -> str:
        for name, server in (("Postgres", database.address), ("Redis", broker.address)):
            if f"{name} at {server}" in obstacle:
                log.warning("%s", obstacle)
                return f"cannot reach {name}; see the API's log, or run `tierline doctor`"
        return obstacle

    if config.workflows:
        return [without_address(each) for each in find_obstacles(config, database, broker)]
    # Taking in traces needs no runner and no broker.
    try:
        database.value("SELECT 1")
    except Unavailable as error:
        return [without_address(str(error))]
    return []


def create_api(project: Project, database: Database, broker: Broker, keyring: Keyring) -> FastAPI:
    app = FastAPI(
        title="Tierline",
        version=version("tierline"),
        # FastAPI's documentation pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        # Only describes the scheme in openapi.json; RequestGuard enforces it.
        dependencies=[Depends(HTTPBearer(auto_error=False))],
    )
    app.add_middleware(RequestGuard, keyring=keyring)
    handle_errors(app)
    describe_answers(app)
    backlog = Backlog(database, project.config.limits.queued_tasks)
    receive_traces(app, project.config, database)
    streams = EventStreams(project.config, database, broker.redis, keyring)

    @app.get("/healthz")
    def health() -> Response:
        obstacles = _public_obstacles(project.config, database, broker)
        return reply({"ready": not obstacles, "problems": obstacles}, 503 if obstacles else 200)

    @app.get(METRICS_PATH, response_class=Response)
    def metrics(caller: MetricsReader) -> Response:
        return Response(Scraper(project, database, broker).scrape(), media_type=CONTENT_TYPE)

    @app.get("/v1/workflows/{name}")
    def get_workflow(caller: TaskReader, name: str) -> Response:
        workflow = project.catalog.newest(name)
        return reply(
            {"name": name, "version": workflow.version, "input_schema": workflow.input_schema}
        )

    @app.post("/v1/tasks", status_code=202)
    def submit_task(
        caller: Submitter,
        submission: submissions.Submission,
        after: BackgroundTasks,
        traceparent: Annotated[str | None, Header()] = None,
        tracestate: Annotated[str | None, Header()] = None,
    ) -> Response:
        if submission.traceparent is None:
            given = {"traceparent": traceparent, "tracestate": tracestate}
            submission = submission.model_copy(update=given)
        receipt = submissions.submit(database, project, _confined(submission, caller), backlog)
        if receipt.is_new:
            after.add_task(broker.wake_runners)
        return reply({"id": receipt.id, "state": receipt.state}, 202 if receipt.is_new else 200)

    @app.get("/v1/tasks")
    def list_tasks(caller: TaskReader, wanted: Annotated[tasks.TaskFilter, Query()]) -> Response:
        wanted = _confined(wanted, caller)
        try:
            if wanted.before:
                require_own_task(database, caller, wanted.before)
        except NotFound:
            return reply({"tasks": []})
        return reply({"tasks": tasks.list_tasks(database, wanted)})

    @app.get("/v1/tasks/{task_id}")
    def get_task(caller: TaskReader, task_id: str, steps: bool = True) -> Response:
        own_id = require_own_task(database, caller, task_id)
        return reply(tasks.read_task(database, own_id, with_steps=steps))

    @app.get("/v1/tasks/{task_id}/events")
    def follow_task(
        caller: TaskReader,
        request: Request,
        task_id: str,
        last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0,
        drafts: bool | None = None,
    ) -> Response:
        own_id = require_own_task(database, caller, task_id)
        # Read first, so that an unknown task is a 404 and not an empty stream.
        tasks.read_task(database, own_id, with_steps=False)
        return StreamingResponse(
            streams.follow(own_id, last_event_id, caller, request.state.key_digest, drafts),
            media_type="text/event-stream",
            headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
        )

    @app.post("/v1/tasks/{task_id}/cancel")
    def cancel_task(caller: Submitter, task_id: str, after: BackgroundTasks) -> Response:
        own_id = require_own_task(database, caller, task_id)
        scope = erasure.task_scope(database, own_id)
        task_control.cancel_task(database, own_id)
        # Its content may expire while a call is still in flight.
        after.add_task(erasure.erase_copies, database, scope, lambda: broker)
        return reply({"id": task_id, "state": "cancelled"})

    @app.post("/v1/tasks/{task_id}/retry", status_code=202)
    def retry_task(
        caller: Submitter, task_id: str, after: BackgroundTasks, options: RetryOptions | None = None
    ) -> Response:
        own_id = require_own_task(database, caller, task_id)
        options = options or RetryOptions()
        task_control.retry_task(database, project.catalog, own_id, options, caller)
        after.add_task(broker.wake_runners)
        return reply({"id": task_id, "state": "queued"}, 202)

    def erased(scope: erasure.Scope, cancel: bool) -> Response:
        done = erasure.erase(database, scope, cancel=cancel)
        erasure.erase_copies(database, scope, lambda: broker)
        return reply(vars(done))

    @app.delete("/v1/tasks/{task_id}/content")
    def erase_task(caller: Eraser, task_id: str, cancel: bool = False) -> Response:
        own_id = require_own_task(database, caller, task_id)
        return erased(erasure.task_scope(database, own_id), cancel)

    @app.delete("/v1/tenants/{tenant:path}/content")
    def erase_tenant(caller: Eraser, tenant: str, cancel: bool = False) -> Response:
        caller.tenant_for(tenant)
        return erased(erasure.tenant_scope(database, tenant), cancel)

    def signalled(receipt: signals.SignalReceipt, after: BackgroundTasks) -> Response:
        if receipt.recorded and receipt.state == "queued":
            after.add_task(broker.wake_runners)
        return reply(vars(receipt), 202 if receipt.recorded else 200)

    @app.post("/v1/tasks/{task_id}/signals/{name:path}", status_code=202)
    def send_signal(
        caller: Submitter, task_id: str, name: str, body: signals.SignalBody, after: BackgroundTasks
    ) -> Response:
        own_id = require_own_task(database, caller, task_id)
        if len(name.encode(errors="replace")) > _LONGEST_SIGNAL_NAME_BYTES:
            raise InvalidRequest("the signal's name is too long; use the name or path of a step")
        return signalled(signals.send_signal(database, own_id, name, body), after)

    @app.get("/v1/questions")
    def list_questions(
        caller: TaskReader, wanted: Annotated[signals.QuestionFilter, Query()]
    ) -> Response:
        wanted = _confined(wanted, caller)
        try:
            if wanted.after:
                signals.require_own_question(database, caller, wanted.after)
        except NotFound:
            return reply({"questions": []})
        return reply({"questions": signals.list_questions(database, wanted)})

    @app.post("/v1/questions/{question_id}/answer", status_code=202)
    def answer_question(
        caller: Submitter, question_id: str, body: signals.Answer, after: BackgroundTasks
    ) -> Response:
        signals.require_own_question(database, caller, question_id)
        return signalled(signals.answer_question(database, question_id, body), after)

    @app.post("/v1/questions/{question_id}/approve", status_code=202)
    def approve_draft(
        caller: Submitter,
        question_id: str,
        after: BackgroundTasks,
        body: signals.Approval | None = None,
    ) -> Response:
        signals.require_own_question(database, caller, question_id)
        receipt = signals.answer_question(database, question_id, body or signals.Approval())
        return signalled(receipt, after)

    @app.post("/v1/outcomes")
    def add_outcome(caller: OutcomeRecorder, outcome: OutcomeRecord) -> Response:
        receipt = record_outcome(database, project.config, _confined(outcome, caller))
        return reply(vars(receipt) | {"recorded": receipt.status == "recorded"})

    @app.get("/v1/refused-messages")
    def list_refused_messages(
        caller: TaskReader, limit: Annotated[int, Query(ge=1, le=1000)] = 50
    ) -> Response:
        messages = submissions.list_refused_messages(database, limit, caller.tenant)
        return reply({"messages": messages})

    require_declared_rights(app)
    return app
