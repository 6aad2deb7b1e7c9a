import io
import json
import pickle

import numpy as np
import pytest

from tierline_policies.learned.gate import PENALTIES, GateModel, fit_gate, fit_ridge
from tierline_policies.learned.gate_features import CheapAnswer

WORDS = [start + end for start in ("ba", "do", "ki", "lu", "me") for end in "fgnprstv"]
ODD_TEXTS = [
    "",
    " \n",
    "x" * 2_000_000,
    "! " * 500_000,
    json.dumps({"rows": [{"id": 1, "note": None}] * 50}),
    "请把这封邮件翻译成英文。",
    "أين طلبي؟ 🙂",
    "nul \0 and half a pair \ud83d",
]


def steps(count, seed):
    """Vectors, prompts and answers that say nothing of any result."""
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(count, 16))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    prompts, answers = ([" ".join(random.choice(WORDS, 12)) for _ in vectors] for _ in range(2))
    return vectors, prompts, [CheapAnswer(answer) for answer in answers]


def telling_steps(count, seed):
    """Steps with their true chances, which the vector and a hedge in the answer decide."""
    vectors, prompts, answers = steps(count, seed)
    random = np.random.default_rng(seed + 100)
    hedges = random.random(count) < 0.4
    answers = [
        CheapAnswer(d.text + " perhaps" * int(h)) for d, h in zip(answers, hedges, strict=True)
    ]
    chances = 1 / (1 + np.exp(-(1.5 + 6 * vectors[:, 0] - 3 * hedges)))
    return vectors, prompts, answers, random.random(count) < chances, chances


def auc(scores, did_do):
    return (np.sign(scores[did_do][:, None] - scores[~did_do]).mean() + 1) / 2


@pytest.fixture(scope="module")
def fitted():
    return fit_gate(*telling_steps(400, seed=0)[:4])


def test_chances_on_new_steps_are_near_the_true_ones(fitted):
    vectors, prompts, answers, did_do, true = telling_steps(500, seed=1)
    before, after = fitted[0].before(vectors, prompts), fitted[0].after(vectors, prompts, answers)
    assert np.abs(after - true).mean() < 0.08
    assert 0.7 < auc(before, did_do) < auc(after, did_do) - 0.05


def test_held_out_chances_rank_as_well_as_the_true_ones_and_no_better(fitted):
    *_, did_do, true = telling_steps(400, seed=0)
    _, before, after = fitted
    assert before.mean() == pytest.approx(did_do.mean(), abs=0.01)
    assert auc(after, did_do) == pytest.approx(auc(true, did_do), abs=0.03)
    assert 0.7 < auc(before, did_do) < auc(after, did_do) - 0.05


def test_noise_teaches_nothing():
    did_do = np.random.default_rng(2).random(300) < 0.7
    gate, before, after = fit_gate(*steps(300, seed=3), did_do)
    assert max(auc(before, did_do), auc(after, did_do)) < 0.6
    assert np.abs(gate.after(*steps(100, seed=4)) - did_do.mean()).mean() < 0.06


@pytest.mark.parametrize("columns", [5, 80])
def test_a_ridge_score_is_that_of_a_refit_without_the_row(columns):
    random = np.random.default_rng(5)
    did_do = (np.arange(40) % 3 > 0).astype(float)
    features = random.normal(size=(40, columns)) + did_do[:, None]
    _, scores = fit_ridge(features, did_do)

    def refit(row, penalty):
        rest, results = np.delete(features, row, 0), np.delete(did_do, row) / did_do.var()
        centred = rest - rest.mean(axis=0)
        slopes = np.linalg.solve(
            centred.T @ centred + penalty * np.eye(columns), centred.T @ results
        )
        return (features[row] - rest.mean(axis=0)) @ slopes * 39 / 40

    penalties = PENALTIES * features.var(axis=0).sum()
    assert any(np.allclose(scores, [refit(row, p) for row in range(40)]) for p in penalties)


@pytest.mark.parametrize(
    "write",
    [
        lambda text, prompt, good: CheapAnswer(text, confidence=0.99 if good else 0.9),
        lambda text, prompt, good: CheapAnswer(text, is_cut_off=not good),
        lambda text, prompt, good: CheapAnswer(text if good else text[:16] * 3),
        lambda text, prompt, good: CheapAnswer(prompt if good else text),
        lambda text, prompt, good: CheapAnswer(json.dumps({"reply": text})[: None if good else -2]),
        lambda text, prompt, good: CheapAnswer(f"{text}我们{'可以' if good else '无法'}办理{text}"),
    ],
    ids=["confidence", "cut off", "repetition", "overlap", "broken JSON", "Chinese"],
)
def test_it_learns_each_sign_of_a_bad_answer(write):
    vectors, prompts, answers = steps(120, seed=6)
    did_do = np.arange(120) % 3 > 0
    answers = [write(d.text, *rest) for d, *rest in zip(answers, prompts, did_do, strict=True)]
    gate, _, _ = fit_gate(vectors[:90], prompts[:90], answers[:90], did_do[:90])
    after = gate.after(vectors[90:], prompts[90:], answers[90:])
    assert list(after > 0.5) == list(did_do[90:])


@pytest.mark.parametrize("passes", [0, 1, 59, 60])
def test_nearly_uniform_results_give_the_base_rate(passes):
    did_do = [row < passes for row in range(60)]
    gate, before, after = fit_gate(*steps(60, seed=7), did_do)
    for chances in (before, after, gate.after(*steps(5, seed=8))):
        assert chances == pytest.approx(passes / 60, abs=0.04)
        assert 0.01 < chances.min() <= chances.max() < 0.99


def test_identical_steps_give_the_base_rate():
    same = np.full((60, 4), 0.5), ["hello"] * 60, [CheapAnswer("")] * 60
    gate, _, _ = fit_gate(*same, [True, True, False] * 20)
    assert gate.after(*same) == pytest.approx(2 / 3, abs=0.01)


def test_odd_texts_train_and_predict(fitted):
    vectors, prompts, answers, did_do, _ = telling_steps(60, seed=9)
    confidences = [None, 0, 1, float("nan")] * 2
    prompts[:8] = ODD_TEXTS
    answers[:8] = map(CheapAnswer, reversed(ODD_TEXTS), confidences)
    for gate in (fitted[0], fit_gate(vectors, prompts, answers, did_do)[0]):
        for chances in (gate.before(vectors, prompts), gate.after(vectors, prompts, answers)):
            assert ((chances > 0) & (chances < 1)).all()
    assert fitted[0].before([], []).shape == (0,)


def test_a_stored_gate_gives_the_same_chances_alone_or_in_a_batch(fitted):
    vectors, prompts, answers, *_ = telling_steps(20, seed=10)
    gate, stored = fitted[0], GateModel.from_bytes(fitted[0].to_bytes())
    after = gate.after(vectors, prompts, answers)
    assert np.array_equal(stored.after(vectors, prompts, answers), after)
    assert np.array_equal(stored.before(vectors, prompts), gate.before(vectors, prompts))
    assert stored.after(vectors[:1], prompts[:1], answers[:1]) == pytest.approx(after[:1])


def test_other_bytes_are_refused(fitted):
    newer = io.BytesIO()
    np.savez(newer, format=2, **fitted[0].arrays)
    for data in (b"", pickle.dumps({}), fitted[0].to_bytes()[:500], newer.getvalue()):
        with pytest.raises(ValueError, match="train a new one"):
            GateModel.from_bytes(data)


def test_rows_that_are_too_few_or_do_not_match_are_refused(fitted):
    vectors, prompts, answers = steps(49, seed=11)
    with pytest.raises(ValueError, match="at least 50"):
        fit_gate(vectors, prompts, answers, [True] * 49)
    with pytest.raises(ValueError, match="vectors of 16, not 8"):
        fitted[0].before(vectors[:, :8], prompts)
    with pytest.raises(ValueError, match="answers do not match"):
        fitted[0].after(vectors, prompts, answers[1:])
