"""The Python client. Tasks and events are the dicts that the HTTP API gives."""

import json
import logging
import math
import os
import random
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any, Self
from urllib.parse import quote
from uuid import uuid4

import httpx2

from tierline.base.backoff import retry_after_s
from tierline.base.errors import (
    STATUS_OF,
    ConfigError,
    Conflict,
    InvalidRequest,
    Overloaded,
    TaskFailed,
    TierlineError,
    Unavailable,
)
from tierline.base.json_output import FINAL_STATES
from tierline.base.payloads import to_json_value
from tierline.base.stray_calls import refuse_in_eval
from tierline.config import environment
from tierline.traces.context import current_headers
from tierline.wire.sse import sse_data

log = logging.getLogger(__name__)

_ERROR_OF = {status: error for error, status in STATUS_OF.items()} | {
    400: InvalidRequest,
    401: ConfigError,
    408: Unavailable,
    413: InvalidRequest,
    502: Unavailable,
    504: Unavailable,
}
# How long a wait outlasts a restart of the API or the database.
_OUTAGE_PATIENCE_S = 120
_WARN_EVERY_S = 60


class Client:
    """Defaults: TIERLINE_URL, and TIERLINE_KEY or TIERLINE_ADMIN_KEY; else `tierline up`'s.

    Asked to wait by a full queue or a rate limit, a call does so for up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, key: str | None = None, *, patience: float = 300
    ) -> None:
        if "" in (url, key):
            # As from a variable that is not set. The default key may be the admin's.
            raise ConfigError("the client's URL or key is empty; give it, or None for the default")
        self._patience_s = patience
        self._warn_at_s = time.monotonic()
        self.url = (url or environment.setting(environment.URL)).rstrip("/")
        try:
            self._http = httpx2.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {key or _default_key(self.url)}"},
                timeout=httpx2.Timeout(60, connect=5),
                trust_env=environment.may_use_proxy(self.url),
            )
        except (httpx2.InvalidURL, ValueError):
            raise ConfigError(
                f"{environment.URL} or its key is malformed; compare them with `tierline env`"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(
        self,
        workflow: str,
        input: Any,
        *,
        key: str | None = None,
        tenant: str | None = None,
        feature: str | None = None,
        data_class: str | None = None,
        budget_usd: str | Decimal | float | None = None,
        priority: int | None = None,
        redo_of: str | None = None,
    ) -> "TaskHandle":
        """With a `key`, submitting again is safe: it gives the same task."""
        options = _given(
            key=key,
            tenant=tenant,
            feature=feature,
            data_class=data_class,
            budget_usd=budget_usd,
            priority=priority,
            redo_of=redo_of,
        )
        # TRACEPARENT is how a script or a CI job hands its trace to a command.
        options |= current_headers() or _given(
            traceparent=os.environ.get("TRACEPARENT"), tracestate=os.environ.get("TRACESTATE")
        )
        response = self._send("POST", "/v1/tasks", {"workflow": workflow, "input": input} | options)
        return TaskHandle(self, response.json()["id"], is_new=response.status_code == 202)

    def task(self, task_id: str) -> "TaskHandle":
        return TaskHandle(self, str(task_id))

    def tasks(self, **filters: str | int | None) -> list[dict[str, Any]]:
        """Newest first. Filters: state, outcome, workflow, tenant, feature, key, before, limit."""
        return list(self._send("GET", "/v1/tasks", **_given(**filters)).json()["tasks"])

    def record_outcome(self, task_id: str | None = None, **fields: Any) -> bool:
        """Takes the fields of `POST /v1/outcomes`. False if the record was already there."""
        return self._record("/v1/outcomes", _given(task_id=task_id, **fields))

    def questions(self, **filters: str | int | None) -> list[dict[str, Any]]:
        """Open questions, oldest first. Filters: task_id, workflow, tenant, after, limit."""
        return list(self._send("GET", "/v1/questions", **_given(**filters)).json()["questions"])

    def answer(self, question_id: str, value: Any, *, human_minutes: float | None = None) -> bool:
        """False if this answer was already there."""
        path = f"/v1/questions/{quote(question_id, safe='')}/answer"
        return self._record(path, {"value": value, "human_minutes": human_minutes})

    def approve(self, question_id: str, *, human_minutes: float | None = None) -> bool:
        """Answer with the question's draft, unchanged."""
        path = f"/v1/questions/{quote(question_id, safe='')}/approve"
        return self._record(path, {"human_minutes": human_minutes})

    def input_schema(self, workflow: str) -> dict[str, Any]:
        path = f"/v1/workflows/{quote(workflow, safe='')}"
        return dict(self._send("GET", path).json()["input_schema"])

    def refused_messages(self, limit: int = 50) -> list[dict[str, Any]]:
        """Submissions through the broker that did not become tasks, newest first."""
        return list(self._send("GET", "/v1/refused-messages", limit=limit).json()["messages"])

    def _record(self, path: str, body: dict[str, Any]) -> bool:
        return bool(self._send("POST", path, body).json()["recorded"])

    def _send(self, method: str, path: str, body: Any = None, /, **query: Any) -> httpx2.Response:
        if method != "GET":
            refuse_in_eval(
                "an eval does not run or change real tasks, as a case's `Client` was about to; "
                "make that call in a tool, and give the case its result"
            )
        try:
            content = None if body is None else json.dumps(to_json_value(body))
        except ValueError as error:
            raise InvalidRequest(f"JSON cannot hold a value ({error}); mend it") from None
        with self._request(method, path, content=content, params=query) as response:
            response.read()
        return response

    @contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        """A successful response, with its body unread."""
        give_up_s = time.monotonic() + self._patience_s
        while True:
            try:
                with self._http.stream(method, path, **options) as response:
                    _raise_for_error(response)
                    yield response
                return
            except httpx2.TransportError as error:
                raise Unavailable(
                    f"cannot reach Tierline at {self.url} ({error or type(error).__name__}); "
                    f"start it with `tierline up`, or check {environment.URL}"
                ) from None
            except Overloaded as refusal:
                if time.monotonic() + refusal.retry_after_s > give_up_s:
                    raise
                self._warn_of_wait(refusal)
                # So that those who were refused together do not come back together.
                time.sleep(refusal.retry_after_s * random.uniform(1, 1.2))

    def _warn_of_wait(self, cause: Unavailable) -> None:
        if time.monotonic() >= self._warn_at_s:
            self._warn_at_s = time.monotonic() + _WARN_EVERY_S
            log.warning("waiting, since %s", cause)


class TaskHandle:
    def __init__(self, client: Client, task_id: str, *, is_new: bool = False) -> None:
        if not task_id.strip("./ "):
            raise InvalidRequest("the task's id is empty; `tierline list` shows their ids")
        self._client = client
        self._path = f"/v1/tasks/{quote(task_id, safe='')}"
        self.id = task_id
        self.is_new = is_new
        """Whether the `submit` that gave this handle created the task."""

    def __repr__(self) -> str:
        return f"TaskHandle({self.id!r})"

    def get(self, *, steps: bool = True) -> dict[str, Any]:
        return dict(self._client._send("GET", self._path, steps=steps).json())

    def wait(self, timeout: float | None = None, *, steps: bool = True) -> dict[str, Any]:
        """The task once it has ended, however it did. Raises TimeoutError after `timeout` s."""
        return self.wait_for_state(FINAL_STATES, timeout, steps=steps)

    def wait_for_state(
        self, states: Collection[str], timeout: float | None = None, *, steps: bool = False
    ) -> dict[str, Any]:
        """For the command line; not part of the public surface."""
        started_s = reached_s = time.monotonic()
        poll_s = 0.02
        while True:
            try:
                task = self.get(steps=False)
                if task["state"] in states:
                    return self.get() if steps else task
                reached_s = time.monotonic()
            except Unavailable as outage:
                if time.monotonic() - reached_s > _OUTAGE_PATIENCE_S:
                    raise
                self._client._warn_of_wait(outage)
            if timeout is not None and time.monotonic() - started_s >= timeout:
                raise TimeoutError(f"task {self.id} has not ended after {timeout:g} s; it goes on")
            time.sleep(poll_s)
            poll_s = min(poll_s * 1.3, 0.5)

    def result(self, timeout: float | None = None) -> Any:
        """What the workflow returned, as JSON. Raises TaskFailed, TimeoutError or Conflict."""
        task = self.wait(timeout, steps=False)
        if task["state"] == "cancelled":
            raise TaskFailed(f"task {self.id} was cancelled")
        if task["state"] == "failed":
            gone = task["content_gone"]
            note = f" (its text is gone: {gone['why']} on {gone['at'][:10]})" if gone else ""
            raise TaskFailed(f"task {self.id} failed: {task['error']}{note}")
        if gone := task["output_gone"]:
            fix = "submit a new task" if gone["why"] == "erased" else "raise `retention.output`"
            raise Conflict(
                f"task {self.id} completed, but its output is gone "
                f"({gone['why']} on {gone['at'][:10]}); {fix}"
            )
        return task["output"]

    def events(self, *, drafts: bool | None = None) -> Iterator[dict[str, Any]]:
        """Every event so far, then each as it happens, until the task ends.

        With `drafts`, text comes as it is written, before any check, and may be withdrawn.
        """
        path = f"{self._path}/events" + ("" if drafts is None else f"?drafts={bool(drafts)}")
        last_id = 0
        reached_s = None

        def pieces() -> Iterator[bytes]:
            nonlocal reached_s
            headers = {"Last-Event-ID": str(last_id)}
            with self._client._request("GET", path, headers=headers) as response:
                for piece in response.iter_bytes():
                    reached_s = time.monotonic()
                    yield piece

        while True:
            try:
                for event in map(json.loads, sse_data(pieces(), most_line_bytes=math.inf)):
                    if event["type"] == "refused":
                        raise ConfigError(event["error"])
                    last_id = event["id"]
                    yield event
                return
            except Unavailable as outage:
                if reached_s is None or time.monotonic() - reached_s > _OUTAGE_PATIENCE_S:
                    raise
                self._client._warn_of_wait(outage)
                time.sleep(0.5)

    def signal(
        self, name: str, value: Any, *, id: str | None = None, human_minutes: float | None = None
    ) -> bool:
        """For `run.wait` or `run.human`. False for a repeat of an `id`."""
        once = str(uuid4()) if id is None else id
        body = {"value": value, "id": once, "human_minutes": human_minutes}
        return self._client._record(f"{self._path}/signals/{quote(name, safe='')}", body)

    def cancel(self) -> None:
        """No further step starts. A call in flight finishes, and is charged."""
        self._client._send("POST", f"{self._path}/cancel")

    def retry(
        self, *, fresh: bool = False, budget_usd: str | Decimal | float | None = None
    ) -> None:
        """Go on from the step that failed or, if `fresh`, start again on the newest code."""
        options = _given(fresh=fresh, budget_usd=budget_usd)
        self._client._send("POST", f"{self._path}/retry", options)

    def erase(self, *, cancel: bool = False) -> None:
        """Erase its content for good. Raises Conflict if it is unfinished, unless `cancel`."""
        self._client._send("DELETE", f"{self._path}/content", cancel=cancel)


def _default_key(url: str) -> str:
    if key := os.environ.get("TIERLINE_KEY"):
        return key
    # The admin key that `tierline up` saved is for its own API, and no other host may see it.
    if os.environ.get(environment.ADMIN_KEY) or environment.is_loopback(url):
        with suppress(Unavailable):
            return environment.setting(environment.ADMIN_KEY)
    raise ConfigError("there is no key; set TIERLINE_KEY to one from `tierline key create`")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _raise_for_error(response: httpx2.Response) -> None:
    if response.is_success:
        return
    try:
        message = json.loads(response.read())["error"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} answered {response.status_code}; see the API's log"
    if response.status_code == 429:
        raise Overloaded(message, retry_after_s(response.headers.get("retry-after")))
    raise _ERROR_OF.get(response.status_code, TierlineError)(message)
