from datetime import date, datetime
from decimal import Decimal

import pytest
import yaml

from tests.support.books import api_tier
from tierline import ConfigError
from tierline.project.project import Project
from tierline.steps.pricing import InputSize, charge_for, hold_usd
from tierline.wire.model import ModelAnswer, Usage

OLD = {"input_usd_per_mtok": 2, "output_usd_per_mtok": 8}
NEW = {"from": date(2027, 1, 1), "input_usd_per_mtok": 4, "output_usd_per_mtok": 8}
SIZE = InputSize(10**6, 10**6)


def load(folder, price, **config):
    written = {"workflows": ["w"], "tiers": {"a": api_tier("m", price)}} | config
    (folder / "tierline.yaml").write_text(yaml.safe_dump(written))
    return Project(folder).config


def test_a_price_holds_from_its_date_in_the_configured_zone(tmp_path):
    tier = load(tmp_path, [OLD, NEW], timezone="America/Sao_Paulo").tiers["a"]
    answer = ModelAnswer(usage=Usage(input_tokens=10**6, output_tokens=0))
    before, after = (datetime.fromisoformat(f"2027-01-01T{t}Z") for t in ("02:59", "03:00"))
    assert charge_for(tier, SIZE, answer, 0, at=before).cost_usd == 2
    charge = charge_for(tier, SIZE, answer, 0, at=after)
    assert (charge.cost_usd, charge.price["from"]) == (4, "2027-01-01")
    # A call may end after the change.
    assert hold_usd(tier, SIZE, 0, at=before) == 4


def test_people_are_charged_at_the_rate_of_the_day_they_worked(tmp_path):
    rates = [{"usd_per_hour": 30}, {"from": date(2027, 1, 1), "usd_per_hour": 60}]
    config = load(tmp_path, OLD, human_usd_per_hour=rates)
    days = ("2026-12-31T23:00Z", "2027-01-01T00:00Z")
    assert [config.human_charge(Decimal(2), datetime.fromisoformat(d))[0] for d in days] == [1, 2]


@pytest.mark.parametrize(
    ("price", "config", "message"),
    [
        ([NEW, OLD], {}, "a later `from`"),
        ([], {}, "the list is empty"),
        ([{"usd_per_hour": 1}, NEW], {}, "mixes prices"),
        ([OLD, OLD | {"form": 1}], {}, r"price\[1\]; did you mean 'from'"),
        ({"purchase_usd": 5}, {}, "lifetime_years: 3"),
        (OLD, {"machines": {"box": {"price": OLD}}}, "a machine is priced by time"),
        (OLD, {"baseline_tier": "b"}, "no tier priced by the token; use one of: a"),
        (OLD, {"human_usd_per_hour": "much"}, "human_usd_per_hour: should be"),
        (None, {"tiers": {"a": api_tier("m", None, machine="box")}}, "not under `machines`"),
        (None, {"tiers": {"a": api_tier("m", OLD, machine="box")}}, "its `machine` has the price"),
    ],
)
def test_a_mistake_in_a_price_names_its_line_and_fix(tmp_path, price, config, message):
    with pytest.raises(ConfigError, match=rf"tierline.yaml:\d+: .*{message}"):
        load(tmp_path, price, **config)
