"""The real API and dashboard on a port, over books whose tasks run in this process."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch
from uuid import uuid4

import httpx2
import uvicorn
from fastapi import FastAPI

from tests.support.books import RULES, Books, ask
from tierline.auth.keys import create_key
from tierline.dashboard.sessions import Session
from tierline.db.broker import Broker
from tierline.learning.label_sample import floors_to_label
from tierline.learning.stored import LearnerStore
from tierline.server.app import create_app
from tierline.server.serving import listen

ADMIN_KEY = "first-admin"
FLOORED = {"when": {"step": "sort"}, "route": ["cheap", "frontier"], "floor": {"min_accuracy": 0.9}}


@dataclass
class Site:
    books: Books
    broker: Broker
    app: FastAPI
    url: str
    http: httpx2.Client

    def new_key(self, role, tenant=None, name=None):
        return create_key(self.books.database, name or uuid4().hex, role, tenant)

    def send(self, key, method, path, **options):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return self.http.request(method, path, headers=headers, **options)

    def post_form(self, key, path, **fields):
        token = Session(None, key or "").form_token
        return self.send(key, "POST", path, data={"token": token} | fields)

    def park(self, tenant, step="draft", **options):
        """The ids of a task that waits for approval, and of its question."""
        task_id = self.books.run(ask(step), {"approve": step}, tenant=tenant, **options)
        query = "SELECT id FROM tierline.open_questions WHERE task_id = %s"
        return {"task_id": str(task_id), "question_id": str(self.books.value(query, task_id))}

    def floor_id(self, tenant):
        """Of a floor that is this tenant's alone."""
        with patch.object(self.books, "learners", LearnerStore(self.books.database)):
            self.books.run(ask("sort"), tenant=tenant)
        [(_, setup)] = floors_to_label(self.books.database, tenant)
        return setup.id


@contextmanager
def serving(servers, folder):
    workflows = [Books.__module__, "tests.auth.flows", "tests.support.fee_flows"]
    with (
        Books(servers, folder, [FLOORED, *RULES], workflows=workflows) as books,
        listen("127.0.0.1", 0) as listener,
    ):
        broker = Broker(servers.broker_url)
        app = create_app(books.project, books.database, broker, ADMIN_KEY)
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            with httpx2.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield Site(books, broker, app, url, http)
        finally:
            server.should_exit = True
            thread.join()
