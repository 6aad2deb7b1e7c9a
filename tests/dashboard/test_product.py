"""A product team's pages, on tasks that really ran."""

import html
import re
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import httpx2
import pytest

from tests.ingest.spans import Trace, as_request
from tests.support import desk_flows
from tests.support.browser import is_shown_as, new_key
from tests.support.cluster import Cluster, eventually
from tests.support.model_server import Answer, ModelServer, last_text
from tierline.base.errors import InvalidRequest
from tierline.dashboard.pages.product.typed_form import read_label, typed_form
from tierline.dashboard.sessions import Session
from tierline.db.database import Database
from tierline.tasks.search import Search, search_tasks

HOSTILE = "</textarea><script>alert(1)</script><img src=x onerror=alert(2)>"
REPLY = "\nYour lamp left us on Monday.\r\nIt should be with you by Thursday."
FLOORED = {"route": ["small", "big"], "floor": {"min_accuracy": 0.9}}
RULES = [
    {"when": {"step": "classify", "tenant": ["blind", "zebra"]}, **FLOORED},
    {"when": {"step": "classify"}, **FLOORED},
    {"route": ["small", "big"]},
]


def respond(request):
    if request.get("response_format"):
        return Answer('{"value": "other"}', logprob=-0.1)
    if HOSTILE in last_text(request):
        return HOSTILE
    is_small = request["model"] == "small"
    return Answer("a rude answer" if is_small else REPLY, work_s=0.02, delay_s=0.01)


@pytest.fixture(scope="module")
def cluster(shared_servers, tmp_path_factory):
    with ModelServer(respond) as server:
        config = {
            "workflows": ["desk_flows"],
            "policy": "policy.yaml",
            "tiers": {name: server.tier(model=name) for name in ("small", "big")},
            "human_usd_per_hour": 30,
        }
        files = {"desk_flows.py": Path(desk_flows.__file__)}
        folder = tmp_path_factory.mktemp("product")
        with Cluster(shared_servers, folder, config, RULES, files) as cluster:
            yield cluster


class Person:
    """Uses the pages over plain HTTP."""

    def __init__(self, cluster, http, role="submit", tenant=None):
        self.http = http
        key = new_key(cluster, role, tenant)
        self.headers = {"Authorization": f"Bearer {key}"}
        self.token = Session(None, key).form_token

    def get(self, path, **query):
        return self.http.get(path, params=query or None, headers=self.headers)

    def post(self, path, action, **fields):
        form = {"token": self.token, "action": action, **fields}
        return self.http.post(path, data=form, headers=self.headers, follow_redirects=True)

    def found(self, **query):
        return re.findall(r'href="/tasks/[^"]+">(.*?)<', self.get("/tasks", **query).text)

    def drawn(self, floor):
        return re.search('name="step_id" value="(.*?)"', self.get(floor).text)[1]


@pytest.fixture(scope="module")
def person(cluster):
    with httpx2.Client(base_url=cluster.url, timeout=60) as http:
        yield lambda *kind: Person(cluster, http, *kind)


def submit(cluster, workflow, key, tenant, **ticket):
    return cluster.client.submit(workflow, ticket, key=key, tenant=tenant)


def question_of(cluster, task):
    query = "SELECT id FROM tierline.open_questions WHERE task_id = %s"
    return f"/inbox/{eventually(lambda: cluster.sql(query, task.id))[0]['id']}"


def test_empty_pages_say_what_to_do(person):
    nobody = person("submit", "nobody")
    for path, advice in {
        "/tasks": "tierline submit",
        "/inbox": "run.human",
        "/labels": "max_loss",
    }.items():
        assert advice in nobody.get(path).text
        assert person("finance").get(path).status_code == 403


def test_from_a_search_to_a_task_its_outcome_and_its_question(cluster, open_tab):
    task = submit(cluster, "support", "order-7", "acme", text="Where is my lamp?")
    task.wait()
    tab = open_tab("submit", "acme")
    tab.go("/tasks?text=MY+LAMP")
    [row] = tab.rows("tasks")
    cost_usd = sum(charge["cost_usd"] for charge in cluster.charges(task.id))
    assert (row["state"], row["outcome"]) == ("completed", "resolved")
    assert is_shown_as(row["cost_usd"], cost_usd)

    tab.follow("order-7")
    assert is_shown_as(tab.figure("cost_usd"), cost_usd)
    assert tab.figure("hops") == "2"
    calls = [line for line in tab.rows("waterfall") if line["tier"]]
    assert [(line["tier"], line["result"]) for line in calls] == [
        ("tool", "ok"),
        ("small", "rejected"),
        ("big", "ok"),
    ]
    assert "small was rejected" in calls[2]["when"]
    assert "hop 2" in calls[2]["when"]
    for line, charge in zip(calls, cluster.charges(task.id), strict=True):
        assert is_shown_as(line["cost_usd"], charge["cost_usd"])
    starts = tab.page.locator(".track .gap").evaluate_all("all => all.map(i => i.offsetWidth)")
    assert starts[-1] > starts[-2] > 0

    tab.page.get_by_label("What happened").select_option("corrected")
    tab.page.get_by_label("Minutes of").fill("4")
    tab.page.get_by_role("button", name="Record outcome").click()
    tab.page.get_by_text("The outcome is recorded.").wait_for()
    assert is_shown_as(tab.figure("cost_usd"), cost_usd + 2)

    # Untouched, a draft with awkward line breaks is approved and not edited.
    asking = submit(cluster, "support", "order-8", "acme", text="And now?", review=HOSTILE)
    question_of(cluster, asking)
    tab.go("/inbox")
    tab.follow(HOSTILE)
    tab.page.get_by_label("Minutes spent").fill("2")
    tab.page.get_by_role("button", name="Approve").click()
    tab.page.get_by_text("Approved.").wait_for()
    done = asking.wait()
    assert (done["output"], done["reworked"]) == (REPLY, False)
    assert cluster.charges(asking.id)[-1]["cost_usd"] == 1


def test_search(cluster, person):
    texts = {"a_1": "Un CAFÉ \x00", "ab1": '100% "sure"', "a_10": "broken lid", "a_": "100 sure"}
    tasks = {key: submit(cluster, "support", key, "find", text=t) for key, t in texts.items()}
    for task in tasks.values():
        task.wait()
    own = person("submit", "find")
    today = str(cluster.value("SELECT tierline.today()"))
    assert own.found(since=today, until=today) == ["a_", "a_10", "ab1", "a_1"]
    assert own.found(until="2020-01-01") == own.found(feature="none") == []
    assert own.found(key="a_1") == ["a_1", "a_10"]
    assert own.found(key=str(tasks["ab1"].id)) == own.found(text='0% "s') == ["ab1"]
    assert own.found(text="café") == ["a_1"]
    assert own.found(text="KeyError") == own.found(state="failed") == ["a_10"]
    assert own.found(outcome="resolved", before=str(tasks["a_"].id)) == ["ab1", "a_1"]
    assert own.get("/tasks", state="lost").status_code == 422
    assert own.get(f"/tasks/{tasks['a_1'].id}").status_code == 200

    def pages(patience_s=0, **wanted):
        before = None
        while True:
            with closing(Database(cluster.database_url)) as database:
                search = Search({"tenant": "find"}, before=before, **wanted)
                found = search_tasks(database, search, patience_s)
            yield [task["key"] for task in found.tasks], found.stopped_at is not None
            if not (before := found.go_on_before):
                return

    assert list(pages(limit=3)) == [(["a_", "a_10", "ab1"], False), (["a_1"], False)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tierline.tasks.search._TEXTS_AT_ONCE", 2)
        assert list(pages(text="caf")) == [([], True), (["a_1"], False)]
        assert list(pages(60, text="sure")) == [(["a_", "ab1"], False)]


def test_a_form_sent_twice_counts_once_and_a_label_is_a_complaint(cluster, person):
    task = submit(cluster, "triage", "twice", "forms", text="I was billed twice")
    task.wait()
    own, path = person("submit", "forms"), f"/tasks/{task.id}"
    assert 'value="&#34;shipping&#34;"' in own.get(path).text
    for records in ("0", "0", "1"):
        own.post(path, "outcome", records=records, human_minutes="2")
    assert [c["cost_usd"] for c in cluster.charges(task.id) if c["kind"] == "human"] == [1, 1]
    refused = own.post(path, "outcome", human_minutes="-3")
    assert (refused.status_code, 'value="-3"' in refused.text) == (422, True)
    assert own.post(path, "label", step="classify", **{"value-0": '"tax"'}).status_code == 422
    for _ in range(2):
        own.post(path, "label", step="classify", source="sample", **{"value-0": '"billing"'})
    query = "SELECT label, source FROM tierline.outcome_records WHERE step > '' AND task_id = %s"
    assert cluster.sql(query, task.id) == [{"label": "billing", "source": "complaint"}]


def test_cancel_retry_erasure_and_another_tenant(cluster, person):
    task = submit(cluster, "support", HOSTILE, "steer", text=HOSTILE, review="Send it?")
    question, path = question_of(cluster, task), f"/tasks/{task.id}"
    own, other = person("submit", "steer"), person("admin", "rival")
    for page in ("/tasks", path, "/inbox", question):
        text = own.get(page).text
        assert html.escape(HOSTILE) in text
        assert "<script>alert" not in text
        assert "<img src=x" not in text
        assert "alert(1)" not in other.get(page).text
    assert other.found(key=str(task.id)) == []
    assert other.get("/tasks", tenant="steer").status_code == 403
    tries = [other.post(path, name, event="resolved") for name in ("cancel", "retry", "outcome")]
    tries.append(other.post(question, "answer", value="mine"))
    assert [response.status_code for response in tries] == [404] * 4
    assert (task.get()["outcome"], question_of(cluster, task)) == ("pending", question)

    own.post(path, "cancel")
    assert "its task is cancelled" in own.post(question, "answer", value="late").text
    own.post(path, "retry", budget_usd="2")
    own.post(question_of(cluster, task), "answer", value="Sorry.")
    done = task.wait()
    assert (done["output"], done["reworked"], Decimal(done["budget_usd"])) == ("Sorry.", True, 2)
    assert own.post(path, "cancel").status_code == 409
    cluster.http.delete(f"/v1/tasks/{task.id}/content").raise_for_status()
    for page in (path, question):
        text = own.get(page).text
        assert "was erased" in text
        assert "Sorry." not in text


def test_typed_answers_and_who_answers_first(cluster, person):
    task = submit(cluster, "refund", "refund-1", "typed")
    first, second = person("submit", "typed"), person()
    question = question_of(cluster, task)

    def answer(who, amount):
        fields = [amount, '"damaged"', "", '["lamp", "bulb"]']
        return who.post(question, "answer", **{f"value-{n}": f for n, f in enumerate(fields)})

    refused = answer(first, "4o")
    assert "is not a number" in refused.text
    assert "bulb" in refused.text
    answer(first, "900")
    eventually(lambda: "needs a manager" in first.get(question).text)
    assert "Your edit is sent." in answer(first, "25.5").text
    assert "count once" in answer(first, "25.5").text
    late = answer(second, "31")
    assert late.status_code == 409
    assert all(words in late.text for words in ("Someone else answered first", "25.5", ">31<"))
    first.post(question_of(cluster, task), "answer", value="false")
    refund = {"amount": 25.5, "reason": "damaged", "note": None, "items": ["lamp", "bulb"]}
    assert task.wait()["output"] == [refund, False]


def test_a_long_task_comes_in_pages_and_an_outside_one_cannot_be_steered(cluster, person):
    task = submit(cluster, "bulk", "long", "long", orders=205)
    task.wait()
    own, path = person(), f"/tasks/{task.id}"
    pages = [own.get(path, page=number).text for number in (1, 2)]
    named = [set(re.findall(r'"step">orders\[(\d+)\]', text)) for text in pages]
    assert named[1]
    assert sorted(map(int, [*named[0], *named[1]])) == list(range(205))
    assert own.get(path, download="waterfall").text.count("tool call") == 205

    trace = Trace()
    spans = [trace.chat(), trace.tool(ms=(1000, 1200))]
    cluster.http.post("/v1/traces", json=as_request(spans)).raise_for_status()
    [row] = eventually(
        lambda: cluster.sql("SELECT id FROM tierline.tasks WHERE key = %s", trace.id)
    )
    text = own.get(f"/tasks/{row['id']}").text
    assert all(words in text for words in ("ran outside Tierline", "look_up", "Record outcome"))
    assert "Retry" not in text


def sample_labels(cluster, tenant):
    """In the order in which a trial reads them."""
    rows = cluster.sql(
        "SELECT source_id::text AS id, label FROM tierline.examples "
        "WHERE tenant = %s AND label_source = 'sample' ORDER BY change",
        tenant,
    )
    return [(row["id"], row["label"]) for row in rows]


def floor_of(cluster, someone, tenant, tasks):
    for task in [submit(cluster, "triage", None, tenant, text=f"Ticket {n}") for n in range(tasks)]:
        task.wait()
    return re.search('href="(/labels/.+?)"', someone.get("/labels").text)[1]


def test_the_sample_is_drawn_by_the_server_and_counts_in_that_order(cluster, person):
    ann, bob = person("submit", "sampled"), person("submit", "sampled")
    floor = floor_of(cluster, ann, "sampled", 12)
    assert person("admin", "rival").post(floor, "draw").status_code == 404
    billing = {"value-0": '"billing"'}
    steps = cluster.sql(
        "SELECT source_id::text AS id, task_id FROM tierline.examples "
        "WHERE tenant = 'sampled' ORDER BY examples.id"
    )
    assert ann.post(floor, "label", step_id=steps[0]["id"], **billing).status_code == 409
    # A step with a complaint is likelier to be wrong, and must stay in the draw.
    ann.post(f"/tasks/{steps[0]['task_id']}", "label", step="classify", **billing)

    ann.post(floor, "draw")
    hard = ann.drawn(floor)
    ann.post(floor, "draw")
    assert ann.drawn(floor) == hard
    ann.post(floor, "pass", step_id=hard)
    order = [hard, ann.drawn(floor)]
    ann.post(floor, "label", step_id=order[1], **billing)
    assert sample_labels(cluster, "sampled") == []
    bob.post(floor, "draw")
    assert bob.drawn(floor) == hard
    bob.post(floor, "label", step_id=hard, none_fits="true")
    assert "which stands" in ann.post(floor, "label", step_id=hard, **billing).text
    assert sample_labels(cluster, "sampled") == [(hard, "(none fits)"), (order[1], "billing")]

    order.append(ann.drawn(floor))
    for _ in range(9):
        order.append(bob.drawn(floor))
        last = bob.post(floor, "label", step_id=order[-1], **billing)
    assert "No recent step is left" in last.text
    # Ann has walked away from hers.
    cluster.sql("UPDATE tierline.label_draws SET touched_at = now() - interval '1 h'")
    bob.post(floor, "draw")
    bob.post(floor, "label", step_id=bob.drawn(floor), **billing)
    assert [step_id for step_id, _ in sample_labels(cluster, "sampled")] == order
    in_turn = [step["id"] for step in steps]
    assert sorted(order) == sorted(in_turn)
    assert order not in (in_turn, in_turn[::-1])


def test_labelling_shows_no_answer_and_adds_to_the_floor(cluster, person, open_tab):
    floor_of(cluster, own := person("submit", "blind"), "blind", 3)
    assert "zebra" in person().get("/labels", download="floors").text
    assert "zebra" not in own.get("/labels", download="floors").text
    tab = open_tab("submit", "blind", viewport={"width": 390, "height": 800})
    tab.go("/labels")
    tab.follow("triage / classify")
    tab.page.get_by_role("button", name="Draw a step").click()
    tab.page.get_by_label("shipping").wait_for()
    assert tab.page.locator(":checked, main a[href^='/tasks']").count() == 0
    assert (tab.text().count("other"), tab.overflows()) == (1, False)
    tab.page.get_by_label("shipping").check()
    tab.page.get_by_role("button", name="Save").click()
    tab.page.get_by_text("Labelled.").wait_for()
    assert [label for _, label in sample_labels(cluster, "blind")] == ["shipping"]
    tab.go("/labels")
    assert [row["sample_labels"] for row in tab.rows("floors")] == ["1"]


@pytest.mark.parametrize(
    "draft",
    ["", "a\x00\r\nb", 0, False, [1], {}, {"a": None, "b": 1.0, "c": {"d": "é"}, "e": True}],
)
def test_an_untouched_form_gives_back_its_draft(draft):
    form = typed_form({}, "Draft", draft)
    assert repr(form.read({field.name: field.text for field in form.fields})) == repr(draft)


def test_a_label_is_whole_and_may_be_null():
    def request(**properties):
        return {"output_schema": {"properties": properties, "required": ["value"]}}

    nullable = {"anyOf": [{"const": "a"}, {"type": "null"}]}
    assert read_label(request(value=nullable), {"value-0": "null"}) == {"value": None}
    both = request(value={"type": "integer"}, urgent={"type": "boolean", "default": False})
    assert read_label(both, {"value-0": "3"}) == {"value": 3, "urgent": False}
    with pytest.raises(InvalidRequest, match="is blank"):
        read_label(both, {"value-1": "true"})


@pytest.mark.parametrize("path", ["/labels", "/floors"])
def test_many_floors_come_in_pages_that_leave_none_out(cluster, person, path):
    tenants = {f"many-{number}" for number in range(9)}
    for task in [submit(cluster, "triage", None, tenant, text="Hi") for tenant in tenants]:
        task.wait()
    admin = person("admin")
    first, second = (admin.get(path, page=number).text for number in (1, 2))
    assert "More floors" in first and "Earlier floors" in second
    shown = [set(re.findall(r"many-\d(?=</td>)", page)) for page in (first, second)]
    assert shown[0] | shown[1] == tenants and not shown[0] & shown[1]
    assert admin.get(path, page="x").status_code == 422
