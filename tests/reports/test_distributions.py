import json

from tests.support.books import Books, ask
from tierline.reports import distributions


def test_percentiles_by_tenant_come_from_each_rows_newest_tasks(
    shared_servers, tmp_path, monkeypatch
):
    def report():
        return json.loads(books.cli("report", "--latency", "--by", "tenant", "--json").stdout)

    with Books(shared_servers, tmp_path) as books:
        for tenant, day, seconds in [("small", 1, 7), *[("big", 1, 9)] * 6, *[("big", 2, 1)] * 3]:
            task_id = books.run(ask("a"), tenant=tenant, at=f"2026-03-0{day} 12:00Z")
            books.sql(
                "UPDATE tierline.tasks SET finished_at = submitted_at + %s * interval '1 s' "
                "WHERE id = %s",
                seconds,
                task_id,
            )
        whole = report()
        monkeypatch.setattr(distributions, "MOST_TASKS", 4)
        monkeypatch.setattr(distributions, "FEWEST_FOR_A_ROW", 1)
        newest = report()
    assert ([row["p50_ms"] for row in whole["rows"]], whole["warnings"]) == ([9000, 7000], [])
    assert [row["p50_ms"] for row in newest["rows"]] == [1000, 7000]
    assert "3 of 10" in newest["warnings"][0]
    assert [row["calls"] for row in newest["calls"]] == [9, 1]
