import math

import numpy as np
import pytest

from benchmarks.floors import labels_to_alarm, labels_to_certify, steps
from tierline_policies.floors import drift, trials
from tierline_policies.floors.evidence import Evidence, known_results, sound_results
from tierline_policies.routing.answers import choices_in, comparable, with_defaults
from tierline_policies.routing.quality import Floor

FLOOR = Floor(min_accuracy=0.83)


def evidence(*rows):
    """A row is its score, then a letter for each of Evidence's flags that is set."""
    flags = [np.array([letter in row[1] for row in rows]) for letter in "csmahdl!"]
    return Evidence(np.array([row[0] for row in rows]), *flags, -np.arange(len(rows)))


def test_flattered_versions_just_below_the_floor_are_rarely_certified():
    found = [labels_to_certify(FLOOR, 0.829, 3000, seed, 0.05, turn=500) for seed in range(60)]
    assert sum(count is not None for count in found) <= 3


def test_versions_well_above_the_floor_are_certified():
    assert all(labels_to_certify(FLOOR, 0.92, 1000, seed) for seed in range(20))


def test_a_bet_gains_nothing_in_the_mean_at_the_floor():
    floor = Floor(min_accuracy=0.5)
    runs = [np.array([(number >> bit) & 1 for bit in range(8)], float) for number in range(256)]
    wealths = [math.exp(trials._log_wealth(floor, run, 1.2)[-1]) for run in runs]
    assert np.mean(wealths) == pytest.approx(1)


def test_failed_trials_never_empty_the_bank():
    stakes = []
    for _ in range(2000):
        stakes.append(trials.next_stake(stakes))
    assert min(stakes) > 1e-7 and sum(stakes) < 1


def test_what_is_unknown_counts_against_the_choice():
    rows = evidence(
        (0.9, "cl!"), (0.9, "c"), (0.1, "cl!"), (0.1, "smhdl!"), (0.9, "mdl!"), (0.9, "c")
    )
    assert list(known_results(FLOOR, rows, 0.5)) == [1, 0, 1, 0]
    assert list(sound_results(FLOOR, rows, 0.5)) == [1, 0, 0, 1, 0]
    assert list(known_results(Floor(max_loss=0.1), rows, 0.5)) == [0, -1]
    assert list(known_results(Floor(min_agreement=0.9), rows, 0.5)) == [1]
    assert list(sound_results(Floor(min_agreement=0.9), rows, 0.5)) == [1, 0]
    sample = evidence((0.9, "cl"), (0.9, "c"), (0.9, "l"))
    assert list(sound_results(FLOOR, sample, 0.5)) == [0, 1]


def test_a_fall_is_found_and_a_steady_stream_is_left_alone():
    assert all(labels_to_alarm(FLOOR, 0.88, 0.6, 200, seed) is not None for seed in range(20))
    assert all(labels_to_alarm(FLOOR, 0.88, 0.88, 2000, seed) is None for seed in range(20))


def test_audits_warn_while_accuracy_still_looks_fine():
    chance = np.random.default_rng(0)
    levels = drift.baselines(FLOOR, steps(chance, 300, 0.9, agreement=0.9), 0)
    assert drift.find_drift(FLOOR, steps(chance, 300, 0.9, agreement=0.9), 0, levels) is None
    assert "agreement was" in drift.find_drift(FLOOR, steps(chance, 60, 0.9, 0.4), 0, levels)


@pytest.mark.parametrize(
    ("answer", "label", "compare"),
    [
        ('{"value": "Card_Arrival"}', "card_arrival", None),
        ('```json\n{"urgent": true}\n```', "TRUE", None),
        ('{"b": 1.0, "a": "x"}', {"a": "x", "b": 1}, None),
        ("First 12, and so 18.", 18, r"\d+"),
    ],
)
def test_an_answer_equals_its_label_however_it_is_wrapped(answer, label, compare):
    assert comparable(answer, compare) == comparable(label, compare) != comparable("other", compare)


def test_choices_come_from_enums_booleans_and_their_products():
    optional = {"anyOf": [{"$ref": "#/$defs/Kind"}, {"type": "null"}]}
    schema = {"$defs": {"Kind": {"enum": ["topUp"]}}, "properties": {"kind": optional}}
    assert {key: c.words for key, c in choices_in(schema).items()} == {
        "topup": "top up",
        "null": "",
    }
    schema["properties"]["urgent"] = {"type": "boolean"}
    assert len(choices_in(schema)) == 4
    schema["properties"]["urgent"]["default"] = False
    assert comparable(with_defaults('{"kind": null}', schema)) in choices_in(schema)
    assert len(choices_in({"properties": {"v": {"enum": ["3.1", "3.10"]}}})) == 2
    schema["properties"]["why"] = {"type": "string"}
    assert choices_in(schema) == choices_in({"properties": {"v": {"enum": ["a", "A"]}}}) == {}
