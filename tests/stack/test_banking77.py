"""Real tickets, with GPT-4's recorded answers. test_steps.py shows the same on our own data."""

from decimal import Decimal

from benchmarks.banking77 import read_rows, replaying, submit_and_report, write_rows


def count_right(rows):
    return sum(row["gpt4"] == row["gold"] for row in rows)


def test_the_report_matches_the_record_and_the_servers_bill(shared_servers, public_data, tmp_path):
    data = public_data / "banking77"
    rows = read_rows(data / "test.csv")
    assert (len(rows), count_right(rows)) == (3080, 2558)
    # Five tickets of each intent. The benchmark runs them all.
    write_rows(tmp_path / "sample.csv", sample := rows[::8])
    with replaying(shared_servers, tmp_path, data) as (cluster, server):
        total = submit_and_report(cluster, tmp_path / "sample.csv")["total"]
        cluster.assert_books_balance()
    assert total["tasks"] == len(server.requests) == len(sample)
    assert total["resolved"] == count_right(sample)
    assert Decimal(total["cost_usd"]) == server.tally_usd
