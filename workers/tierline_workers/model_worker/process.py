"""A Celery worker that serves one local tier. It needs no workflow code and no database."""

import logging
import threading
from contextlib import ExitStack, suppress
from uuid import uuid4

from tierline.base.errors import ConfigError
from tierline.base.periodic import repeat
from tierline.db.broker import BROKER_ERRORS, GENERATE, Broker, tier_queue
from tierline.project.project import Project
from tierline_workers.celery.drafts import DraftWriter
from tierline_workers.celery.watchdog import exit_unless_done
from tierline_workers.celery.worker import (
    between_tasks,
    run_worker,
    stop_worker,
    use_own_transport,
    worker_name,
)
from tierline_workers.model_worker.cores import CoreClaim, claim_for_tier
from tierline_workers.model_worker.forgetting import Forgetter
from tierline_workers.model_worker.loading import Loader, Reserve
from tierline_workers.model_worker.processor import this_processor
from tierline_workers.model_worker.served_model import ServedModel, worker_tier
from tierline_workers.model_worker.serving import Server

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1
_FORGET_EVERY_S = 1
_PRESUMED_DEAD_AFTER_S = 5
# An unloaded worker notices a request within this time.
_TEND_EVERY_S = 0.1
_MOST_EMBEDDED_TOGETHER = 16
# The heartbeat has its own thread, so a worker that is stuck in llama.cpp would look alive.
_STUCK_PAST_TIMEOUT_S = 120


def run_model_worker(project: Project, broker: Broker, tier_name: str) -> None:
    worker_tier(project.config, tier_name)
    # Before the model loads, which is where a worker most often dies.
    broker.note_start(tier_name)
    cores = CoreClaim(this_processor())
    threads = claim_for_tier(cores, project.config, tier_name)
    cores.report(threads)
    with ExitStack() as held:
        held.callback(cores.release)
        model = ServedModel.of_tier(project, tier_name, threads, log.info)
        try:
            model.load()
            log.info("loaded and warmed %s in %.2f s", model.path.name, model.load_s)
            _serve(project, broker, tier_name, model, cores)
        except ConfigError as error:
            raise project.file.error(["tiers", tier_name], str(error)) from None


def _serve(
    project: Project, broker: Broker, tier_name: str, model: ServedModel, cores: CoreClaim
) -> None:
    tier, queue = project.config.worker_tiers[tier_name], tier_queue(tier_name)
    name = worker_name(tier_name)
    # Containers repeat hostnames and pids. A health check knows its own by the ending.
    worker_id = f"{uuid4().hex}-{name}"
    reserve = Reserve(
        broker.redis,
        tier_name,
        worker_id,
        keep_warm=tier.keep_warm,
        lapses_after_s=_PRESUMED_DEAD_AFTER_S,
    )
    loader = Loader(model, cores, reserve, tier.unload_after)
    forgetter = Forgetter(broker.redis, model)
    drafts = DraftWriter(broker.redis, project.config)
    span_attributes = {"tierline.tier": tier_name, "tierline.worker": name}
    server = Server(broker.redis, model, drafts, forgetter, worker_id, span_attributes)
    exited, beating = threading.Event(), threading.Lock()
    failures: list[Exception] = []

    @broker.app.task(name=GENERATE, shared=False)
    def generate(**message: str) -> None:
        # After a freeze, or in an emptied Redis, a runner would take the ticket's holder for dead.
        with suppress(*BROKER_ERRORS):
            broker.join_pool(tier_name, worker_id, _PRESUMED_DEAD_AFTER_S)
        messages = [message]
        if tier.is_learned:
            with suppress(*BROKER_ERRORS):
                messages += broker.take_waiting(queue, _MOST_EMBEDDED_TOGETHER - 1)
        with exit_unless_done(tier.timeout + _STUCK_PAST_TIMEOUT_S):
            server.serve(messages)
        loader.note_use()

    def wants_requests() -> bool:
        try:
            with suppress(*BROKER_ERRORS):
                loader.tend()
        except Exception as error:
            # Alive but unable to load, it would keep requests from going down their routes.
            failures.append(error)
            stop_worker()
        return model.is_loaded

    def heartbeat() -> None:
        with beating:
            if not exited.is_set():
                reserve.renew()
                broker.join_pool(tier_name, worker_id, _PRESUMED_DEAD_AFTER_S)

    def announce() -> None:
        repeat(heartbeat, _HEARTBEAT_S, until=exited)
        repeat(forgetter.forget_what_is_gone, _FORGET_EVERY_S, until=exited)
        log.info("tier '%s' is served by %s", tier_name, model.path.name)

    use_own_transport(broker.app, lambda *_: log.warning("dropped a message that is no request"))
    between_tasks(broker.app, queue, wants_requests, _TEND_EVERY_S)
    try:
        run_worker(
            broker.app,
            on_ready=announce,
            on_stop=lambda: None,
            hostname=name,
            queues=[queue],
            # In this process: llama.cpp does not survive a fork, and takes one call at a time.
            pool_cls="solo",
            concurrency=1,
            prefetch_multiplier=1,
        )
    finally:
        exited.set()
        # A heartbeat under way would put the worker back.
        with beating, suppress(*BROKER_ERRORS):
            broker.leave_pool(tier_name, worker_id)
            reserve.leave()
    if failures:
        raise failures[0]
