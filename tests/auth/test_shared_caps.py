"""A tenant's key learns no figure of a cap that tenants share."""

import json

from tests.auth.site import ADMIN_KEY
from tests.support.books import ask
from tierline_migrations import sql_files

# No id or time could hold these by chance.
CAP, LEFT, SPENT = "0.0173137", "0.0023137", "0.015"


def seen_by(site, key, task_id):
    paths = [f"/v1/tasks/{task_id}", f"/v1/tasks/{task_id}/events", "/v1/tasks"]
    replies = [site.send(key, "GET", path) for path in (*paths, f"/tasks/{task_id}", "/budgets")]
    assert {reply.status_code for reply in replies} == {200}
    return " ".join(reply.text for reply in replies)


def test_a_refusal_and_its_alert_show_a_tenant_only_its_own_cap(site):
    own_cap = {"tenant": "small", "per": "day", "usd": "0.000777"}
    site.books.configure(budgets=[{"per": "month", "usd": CAP, "alert_at": [1]}, own_cap])
    own = site.books.run(ask("hard"), tenant="small")
    assert "$0.000777 is left" in seen_by(site, site.new_key("engineer", "small"), own)

    site.books.run(ask("hard", reported_usd=SPENT), tenant="big")
    task_id = site.books.run(ask("hard"), tenant="guest")
    seen = seen_by(site, site.new_key("engineer", "guest"), task_id)
    assert "BudgetExceeded" in seen
    assert [usd for usd in (CAP, LEFT, f'"{SPENT}"') if usd in seen] == []
    assert CAP in site.send(ADMIN_KEY, "GET", f"/v1/tasks/{task_id}/events").text


def test_an_upgrade_takes_those_figures_out_of_what_is_stored(site):
    site.books.configure(budgets=[])
    task_id = site.books.run(ask("easy", rejected_by=["cheap", "frontier"]), tenant="old")
    cap = f"the monthly cap of ${CAP} on feature chat"
    own = "$0.5 is left of the daily cap of $7 on tenant old"
    fix = "raise the cap, or lower max_output_tokens"
    said = f"it could cost $1, and ${LEFT} is left of {cap}; {fix}; and {own}; {fix}"
    for change in (
        "tasks SET error = %(said)s, traceback = %(said)s WHERE id",
        "steps SET error = error || jsonb_build_object('message', %(said)s::text) WHERE task_id",
        "attempts SET reason = %(said)s, problem = %(said)s WHERE task_id",
        "events SET details = details || jsonb_build_object('error', %(said)s::text) WHERE task_id",
    ):
        site.books._connection.execute(
            f"UPDATE tierline.{change} = %(id)s", {"said": said, "id": task_id}
        )
    alert = json.dumps({"cap": cap, "cap_usd": CAP})
    site.books.sql("SELECT tierline.add_event(%s, 'budget_alert', %s)", task_id, alert)
    site.books.sql(sql_files.read("corrections/0003_shared_caps.sql"))
    seen = seen_by(site, site.new_key("engineer", "old"), task_id)
    assert own in seen and CAP not in seen and LEFT not in seen
