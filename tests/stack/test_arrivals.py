"""The replay of arrivals, on a made-up burst."""

from decimal import Decimal

from benchmarks.arrivals import Arrival, Sizing, busiest_stretch, print_results, replay, stack


def test_the_stretch_is_chosen_by_work_and_not_by_calls():
    trace = [*(Arrival(at_s, 10, 10) for at_s in range(5)), Arrival(20, 10, 90), Arrival(24, 1, 1)]
    assert busiest_stretch(trace, 5) == (20, [Arrival(0, 10, 90), Arrival(4, 1, 1)])


def test_a_burst_overflows_and_the_api_is_paid_for_just_that(shared_servers, tmp_path, capsys):
    burst = [Arrival(0, 1000, 100)] * 8
    with stack(shared_servers, tmp_path, Sizing(1, 2, 10), speed=2) as cluster:
        result = replay(cluster, "overflow", burst, speed=2)
        cluster.assert_books_balance()
    assert result["resolved"] == 8
    assert 0 < result["overflowed"] < 1
    assert result["api_usd"] == round(result["overflowed"] * 8) * Decimal("0.00065")
    assert result["usd_per_resolved"] * 8 > result["api_usd"]
    print_results({"overflow": result}, budget_s=10)
    assert "cost of 1,000 resolved" in capsys.readouterr().out
