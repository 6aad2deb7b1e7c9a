"""Sends one webhook's deliveries, signed as Standard Webhooks sets out."""

import base64
import hmac
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2

from tierline.base.backoff import backoff_s
from tierline.base.errors import one_line
from tierline.base.json_output import to_json
from tierline.config.environment import may_use_proxy
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.project.project import Project
from tierline.tasks import deliveries

log = logging.getLogger(__name__)

_AT_ONCE = 16
_TIMEOUT_S = 10
_CLAIM_S = 25
_LONGEST_BACKOFF_S = 600


class WebhookSender:
    def __init__(self, project: Project, database: Database, name: str) -> None:
        self._project = project
        self._database = database
        self._name = name
        self._webhook = project.config.webhooks[name]
        self._secret = project.secrets.webhook_secret(name)
        self._http = httpx2.Client(timeout=_TIMEOUT_S, trust_env=may_use_proxy(self._webhook.url))

    def send_due(self) -> None:
        while due := deliveries.claim_deliveries(self._database, self._name, _AT_ONCE, _CLAIM_S):
            with ThreadPoolExecutor(_AT_ONCE) as threads:
                list(threads.map(self._deliver, due))

    def _deliver(self, delivery: Row) -> None:
        data = delivery["details"] | self._content(delivery)
        body = to_json({"type": delivery["type"], "timestamp": delivery["at"], "data": data})
        message_id, sent_at = f"msg_{delivery['id'].hex}", str(int(time.time()))
        signature = hmac.digest(self._secret, f"{message_id}.{sent_at}.{body}".encode(), "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": sent_at,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        try:
            # The reply's body is not read: it could be endless.
            with self._http.stream(
                "POST", self._webhook.url, content=body, headers=headers
            ) as reply:
                problem = None if reply.is_success else f"it answered {reply.status_code}"
        except httpx2.HTTPError as error:
            problem = one_line(error)
        if problem is None:
            return deliveries.finish_delivery(self._database, delivery["id"])
        log.warning("webhook '%s' will be tried again: %s", self._name, problem)
        wait_s = backoff_s(delivery["tries"] - 1, 1, _LONGEST_BACKOFF_S)
        return deliveries.postpone_delivery(self._database, delivery["id"], problem, wait_s)

    def _content(self, delivery: Row) -> dict[str, Any]:
        """A task's own text is sent only to a region that its data may go to."""
        if delivery["content"] is None:
            return {}
        if bar := self._project.region_bar_on(delivery, self._webhook.region):
            return {"withheld": bar}
        return {name: part for name, part in delivery["content"].items() if name != "takes_draft"}
