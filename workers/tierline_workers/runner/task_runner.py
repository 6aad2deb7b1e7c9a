"""Takes one claimed task from the top of its workflow to its end."""

import logging
import threading
from contextlib import suppress
from functools import lru_cache, partial

from opentelemetry import context

from tierline.base.errors import Unavailable
from tierline.base.periodic import repeat
from tierline.config.tier import RemoteTier
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.evals.effects import effects_for
from tierline.learning.acceptance import acceptance_for
from tierline.learning.stored import LearnerStore
from tierline.project.policies import load_policy
from tierline.project.project import Project
from tierline.steps.execution import Execution
from tierline.steps.step import LeaseLost, Parked, RunnerStopping
from tierline.tasks.journal import PostgresJournal
from tierline.tasks.leases import Lease, Leases
from tierline.tasks.monitor import PostgresMonitor
from tierline.traces.tool_spans import listen_to_users_spans
from tierline.wire.model import Engine
from tierline.workflows.execute import execute
from tierline_workers.celery.drafts import DraftWriter
from tierline_workers.runner.local_engine import LocalEngine

log = logging.getLogger(__name__)

_FORGET_EVERY_S = 10


class TaskRunner:
    def __init__(
        self,
        project: Project,
        database: Database,
        broker: Broker,
        leases: Leases,
        stopping: threading.Event,
    ) -> None:
        self._project = project
        self._database = database
        self._leases = leases
        self._stopping = stopping
        self._monitor = PostgresMonitor(database, project.config, leases.runner_id)
        learners = LearnerStore(database)
        self._acceptance = partial(acceptance_for, learners)
        repeat(learners.forget_withdrawn_versions, _FORGET_EVERY_S, until=stopping)
        listen_to_users_spans()
        # A version never changes.
        self._policy = lru_cache(maxsize=64)(partial(load_policy, database))
        drafts = DraftWriter(broker.redis, project.config)
        self.engines: dict[str, Engine] = {
            name: tier.connect(project.secrets.credentials(name), drafts)
            if isinstance(tier, RemoteTier)
            else LocalEngine(name, broker, stopping)
            for name, tier in project.config.tiers.items()
        }

    def run(self, lease: Lease) -> None:
        in_trace = context.attach(lease.trace)
        # Either way the lease is no longer renewed, and a sweep takes it from there.
        with suppress(LeaseLost, Unavailable):
            try:
                # A suspect gets this far only once it has the runner to itself.
                if not lease.is_suspect or self._leases.note_alone(lease):
                    self._run_to_end(lease)
            except RunnerStopping:
                self._leases.release(lease)
            finally:
                context.detach(in_trace)

    def _run_to_end(self, lease: Lease) -> None:
        config = self._project.config
        journal = PostgresJournal(self._database, lease, config, self._stopping)
        workflow = self._project.catalog.exact(lease.task.workflow, lease.workflow_version)
        policy = self._policy(lease.policy_version)
        execution = Execution(
            lease.task,
            config,
            policy,
            self.engines,
            journal,
            workflow.data_class,
            monitor=self._monitor,
            acceptance=self._acceptance,
            effects=effects_for(lease),
        )
        try:
            journal.complete(execute(workflow, execution))
        except Parked:
            journal.park()
        except (LeaseLost, RunnerStopping):
            raise
        except BaseException as error:
            # Its message may be a user's text, and no erasure reaches a log.
            log.warning(
                "task %s failed with %s; `tierline show` says why",
                lease.task.id,
                type(error).__name__,
            )
            journal.fail(error)
