"""Answers a model worker's messages: a ticket, a span and a reply for each."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from opentelemetry.trace import Span, SpanKind, StatusCode
from redis import Redis

from tierline.base.errors import one_line
from tierline.traces.context import context_from
from tierline.traces.tracer import columns_of, tracer
from tierline.wire.model import EngineError, ModelRequest
from tierline_workers.celery.drafts import DraftWriter
from tierline_workers.celery.mailbox import Mailbox, Reply
from tierline_workers.llama.question import Outcome, Question
from tierline_workers.model_worker.forgetting import Forgetter
from tierline_workers.model_worker.served_model import ServedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Call:
    attempt_id: str
    mailbox: Mailbox
    span: Span
    is_traced: bool


@dataclass(frozen=True)
class Server:
    redis: Redis
    model: ServedModel
    drafts: DraftWriter
    forgetter: Forgetter
    worker_id: str
    span_attributes: Mapping[str, str]

    def serve(self, messages: list[dict[str, str]]) -> None:
        calls, questions = [], []
        span_name = f"generate {self.model.tier.model}"
        for message in messages:
            attempt_id, traceparent = message.get("attempt_id", ""), message.get("traceparent", "")
            mailbox = Mailbox(self.redis, attempt_id)
            if (ticket := mailbox.take_ticket(self.worker_id)) is None:
                continue
            span = tracer.start_span(
                span_name, context_from(traceparent), SpanKind.SERVER, self.span_attributes
            )
            call = _Call(attempt_id, mailbox, span, bool(traceparent))
            try:
                request = ModelRequest.model_validate_json(ticket.request)
            except ValueError as error:
                self._reply(call, EngineError("worker_error", one_line(error)))
                continue
            calls.append(call)
            on_text = partial(self.drafts.write, attempt_id)
            questions.append(Question(request, ticket.left_s, on_text, attempt_id))
        unanswered = dict(enumerate(calls))
        try:
            with self.forgetter.reading([call.attempt_id for call in calls]):
                for place, outcome in self.model.answer(questions):
                    self._reply(unanswered.pop(place), outcome)
        except Exception as error:
            log.exception("attempt %s failed", ", ".join(call.attempt_id for call in calls))
            for call in unanswered.values():
                self._reply(call, EngineError("worker_error", one_line(error)))

    def _reply(self, call: _Call, outcome: Outcome) -> None:
        reply = (
            Reply.failure(outcome) if isinstance(outcome, EngineError) else Reply(answer=outcome)
        )
        call.span.set_status(StatusCode.ERROR if reply.error_code else StatusCode.OK)
        call.span.end()
        if reply.answer and call.is_traced:
            # The runner stores it, since this process has no database.
            reply.answer = reply.answer.model_copy(update={"spans": [columns_of(call.span)]})
        self.drafts.finish(call.attempt_id)
        call.mailbox.send_reply(reply)
