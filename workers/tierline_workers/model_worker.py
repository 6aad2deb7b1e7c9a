"""A Celery worker that serves one local tier. It needs no workflow code and no database."""

import hashlib
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psutil
from opentelemetry.trace import SpanKind, StatusCode

from tierline.broker import BROKER_ERRORS, GENERATE, Broker, tier_queue
from tierline.config.model import Config
from tierline.config.project import Project
from tierline.config.tier import Tier
from tierline.errors import ConfigError, one_line, suggest
from tierline.steps.engine import EngineError, ModelAnswer, ModelRequest
from tierline.traces.context import context_from
from tierline.traces.tracer import columns_of, tracer
from tierline_workers.celery_worker import repeat, run_worker, worker_name
from tierline_workers.mailbox import Mailbox, Reply
from tierline_workers.models.embedder import Embedder
from tierline_workers.models.files import resolve_model
from tierline_workers.models.llama import LlamaModel
from tierline_workers.models.params import SamplingParams, parse_params

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1
_PRESUMED_DEAD_AFTER_S = 5
_SAMPLE_BYTES = 2**20


def run_model_worker(project: Project, broker: Broker, tier_name: str) -> None:
    local = [name for name, tier in project.config.tiers.items() if tier.has_workers]
    if tier_name not in local:
        raise ConfigError(
            f"'{tier_name}' is not a llama.cpp or learned tier; {suggest(tier_name, local)}"
        )
    tier = project.config.tiers[tier_name]
    # Before the model loads, which is where a worker most often dies.
    broker.note_start(tier_name)
    try:
        path = resolve_model(tier.model, base_dir=project.folder, progress=log.info)
        serve = _load(path, tier, project.config)
    except ConfigError as error:
        raise project.file.error(["tiers", tier_name], str(error)) from None
    weights = _identify(path)
    worker_id, name = uuid4().hex, worker_name(tier_name)
    exited = threading.Event()

    @broker.app.task(name=GENERATE, shared=False)
    def generate(attempt_id: str, request: str, traceparent: str = "", **newer: str) -> None:
        mailbox = Mailbox(broker.redis, attempt_id)
        left_s = mailbox.take_ticket(worker_id)
        if left_s is None:
            return
        span = tracer.start_span(
            f"generate {tier.model}",
            context_from(traceparent),
            SpanKind.SERVER,
            {"tierline.tier": tier_name, "tierline.worker": name},
        )
        try:
            answer = serve(ModelRequest.model_validate_json(request), left_s)
            reply = Reply(answer=answer.model_copy(update={"weights": weights}))
        except EngineError as error:
            reply = Reply.failure(error)
        except Exception as error:
            log.exception("attempt %s failed", attempt_id)
            reply = Reply(error_code="worker_error", error_message=one_line(error))
        span.set_status(StatusCode.ERROR if reply.error_code else StatusCode.OK)
        span.end()
        if reply.answer and traceparent:
            # The runner stores it, since this process has no database.
            reply.answer = reply.answer.model_copy(update={"spans": [columns_of(span)]})
        mailbox.send_reply(reply)

    def heartbeat() -> None:
        broker.join_pool(tier_name, worker_id, _PRESUMED_DEAD_AFTER_S)

    def announce() -> None:
        repeat(heartbeat, _HEARTBEAT_S, until=exited)
        log.info("tier '%s' is served by %s", tier_name, path.name)

    try:
        run_worker(
            broker.app,
            on_ready=announce,
            on_stop=lambda: None,
            hostname=name,
            queues=[tier_queue(tier_name)],
            # In this process: llama.cpp does not survive a fork, and takes one call at a time.
            pool_cls="solo",
            concurrency=1,
            prefetch_multiplier=1,
        )
    finally:
        exited.set()
        with suppress(*BROKER_ERRORS):
            broker.leave_pool(tier_name, worker_id)


def _load(path: Path, tier: Tier, config: Config) -> Callable[[ModelRequest, float], ModelAnswer]:
    if tier.engine == "learned":
        # An embedding is brief, so this pool takes no share of the cores from the chat models.
        embedder = Embedder(path, threads=tier.threads or 1)
        return lambda request, left_s: embedder.answer(request, timeout_s=left_s)
    model = LlamaModel(
        path,
        context_tokens=tier.context_tokens,
        threads=tier.threads or _share_of_cores(config),
        params=tier.params,
    )

    def generate(request: ModelRequest, left_s: float) -> ModelAnswer:
        known = {k: v for k, v in request.params.items() if k in SamplingParams.model_fields}
        return model.generate(request, timeout_s=left_s, sampling=parse_params(known | tier.params))

    return generate


def _share_of_cores(config: Config) -> int:
    """llama.cpp's threads wait for each other, so more threads than cores is very slow."""
    instances = sum(tier.instances for tier in config.tiers.values() if tier.engine == "llama.cpp")
    cores = psutil.cpu_count(logical=False) or 1
    with suppress(AttributeError):
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    return max(cores // instances, 1)


def _identify(path: Path) -> str:
    """The header names the quantisation and the tail samples the weights; all would take long."""
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        file.seek(max(size_bytes - _SAMPLE_BYTES, 0))
        digest = hashlib.sha256(head + file.read()).hexdigest()[:12]
    return f"{path.name} ({size_bytes} bytes, {digest})"
