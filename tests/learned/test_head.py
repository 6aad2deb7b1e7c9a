import io

import numpy as np
import pytest

from tierline_policies.learned import ridge
from tierline_policies.learned.head import Head, fit

WIDTH = 48


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


class Topics:
    """A cloud of unit vectors for each choice, all leaning one way as real embeddings do."""

    def __init__(self, count, *, noise=1.0, lean=1.0, seed=0):
        self.random = np.random.default_rng(seed)
        self.lean = lean * self.random.normal(size=WIDTH)
        self.centres = self.lean + self.random.normal(size=(count, WIDTH))
        self.noise = noise

    def draw(self, count, shares=None):
        picks = self.random.choice(len(self.centres), count, p=shares)
        return self.around(picks), [f"c{pick}" for pick in picks]

    def around(self, picks):
        noise = self.noise * self.random.normal(size=(len(picks), WIDTH))
        return unit(self.centres[picks] + noise)

    def strangers(self, count):
        return unit(self.lean + 1.5 * self.random.normal(size=(count, WIDTH)))


def fit_labels(vectors, answers):
    return fit(vectors, answers, ["label"] * len(answers))


def accuracy(guesses, truth):
    return np.mean(np.array(guesses.answers) == truth)


@pytest.mark.parametrize(("count", "noise", "shares"), [(30, 2, None), (2, 4, [0.9, 0.1])])
def test_scores_and_left_out_guesses_foretell_accuracy(count, noise, shares):
    topics = Topics(count, noise=noise)
    head, left_out = fit_labels(*(training := topics.draw(800, shares)))
    vectors, truth = topics.draw(2000, shares)
    guesses = head.guess(vectors)
    right = accuracy(guesses, truth)
    assert 0.75 < right < 0.97
    assert accuracy(left_out, training[1]) == pytest.approx(right, abs=0.04)
    assert guesses.scores.mean() == pytest.approx(right, abs=0.04)
    assert left_out.scores.mean() == pytest.approx(right, abs=0.04)
    assert np.mean((np.array(guesses.answers) == truth)[guesses.scores > 0.95]) > 0.95


def test_answers_that_are_noise_score_low():
    topics = Topics(5)
    vectors, answers = topics.draw(600)
    head, _ = fit_labels(vectors, topics.random.permutation(answers).tolist())
    assert np.mean(head.guess(topics.draw(500)[0]).scores >= 0.6) < 0.02


def test_left_out_votes_equal_those_of_a_fit_without_the_row():
    vectors, answers = Topics(3).draw(150)
    targets = (np.array(answers)[:, None] == ["c0", "c1", "c2"]).astype(np.float32)
    gram = ridge.kernel(vectors @ vectors.T)
    _, votes = ridge.solve(gram.copy(), np.full(150, 0.2, np.float32), targets)
    weights = np.linalg.solve(gram[1:, 1:] + 0.2 * np.eye(149), targets[1:])
    assert votes[0] == pytest.approx(gram[0, 1:] @ weights, abs=1e-3)


@pytest.mark.parametrize("lean", [0, 5])
def test_it_abstains_on_strangers_however_alike_all_vectors_are(lean):
    topics = Topics(10, noise=0.7, lean=lean)
    vectors, answers = topics.draw(500)
    # Repeats must not narrow what counts as familiar.
    head, _ = fit_labels(np.vstack([vectors, vectors]), answers * 2)
    assert np.mean(head.guess(topics.draw(2000)[0]).scores == 0) < 0.015
    assert np.mean(head.guess(topics.strangers(200)).scores == 0) > 0.95


def test_inputs_without_answers_teach_too():
    topics = Topics(20, noise=1.4)
    picks = [*range(20)] * 2
    examples, answers = topics.around(picks), [f"c{pick}" for pick in picks]
    seen, seen_truth = topics.draw(500)
    vectors, truth = topics.draw(1000)
    before, _ = fit(examples, answers, ["example"] * 40)
    after, left_out = fit(
        np.vstack([seen, examples]), [None] * 500 + answers, ["seen"] * 500 + ["example"] * 40
    )
    assert accuracy(after.guess(vectors), truth) > accuracy(before.guess(vectors), truth) + 0.04
    assert np.mean(np.array(left_out.answers[:500]) == seen_truth) > 0.8


def test_inputs_without_answers_do_not_erode_a_common_choice():
    topics = Topics(2, noise=3)
    examples, answers = topics.draw(100, [0.9, 0.1])
    seen, _ = topics.draw(500, [0.9, 0.1])
    vectors, truth = topics.draw(1000, [0.9, 0.1])
    before, _ = fit_labels(examples, answers)
    after, _ = fit(
        np.vstack([examples, seen]), answers + [None] * 500, ["label"] * 100 + ["seen"] * 500
    )
    assert accuracy(after.guess(vectors), truth) > accuracy(before.guess(vectors), truth) - 0.01


def test_a_label_outranks_any_number_of_teacher_answers_for_the_same_input():
    vectors, answers = Topics(2).draw(40)
    disputed = vectors[[answers.index("c0")]]
    head, _ = fit(
        np.vstack([vectors, *[disputed] * 21]),
        [*answers, *["c0"] * 20, "c1"],
        ["teacher"] * 60 + ["label"],
    )
    assert head.guess(disputed).answers == ["c1"]


def test_contradictory_labels_leave_it_unsure():
    head, _ = fit_labels(np.eye(3)[[0, 0, 1, 2]], ["a", "b", "a", "b"])
    unsure, sure = head.guess(np.eye(3)[:2]).scores
    assert 0 < unsure < 0.6 < sure


@pytest.mark.parametrize("rows", [[0], [0, 0], [0, 1]])
def test_one_choice_and_a_row_or_two_are_enough(rows):
    head, left_out = fit_labels(np.eye(3)[rows], ["only"] * len(rows))
    guesses = head.guess([[1, 0, 0], [-0.6, -0.8, 0]])
    assert guesses.answers == ["only", "only"]
    assert guesses.scores[0] > 0 == guesses.scores[1]
    assert left_out.answers == ["only"] * len(rows) and np.isfinite(left_out.scores).all()


def test_names_alone_give_a_head_with_a_thousand_choices():
    names = [f"c{number}" for number in range(1000)]
    topics = Topics(1000, noise=0.3)
    head, _ = fit(unit(topics.centres), names, ["name"] * 1000)
    vectors, truth = topics.draw(50)
    assert head.guess(vectors).answers == truth


def test_it_picks_only_among_the_allowed():
    topics = Topics(3)
    head, _ = fit_labels(*topics.draw(90))
    vectors = topics.around([0, 1])
    narrowed = head.guess(vectors, allowed={"c1", "c2", "new"})
    assert narrowed.answers[0] != "c0" and narrowed.answers[1] == "c1"
    assert narrowed.scores[0] < head.guess(vectors).scores[0]
    unknown = head.guess(vectors, allowed={"new"})
    assert (unknown.answers, unknown.scores.tolist()) == (["", ""], [0, 0])
    assert head.guess([]).answers == []


def test_a_stored_head_guesses_the_same():
    topics = Topics(3)
    vectors, answers = topics.draw(60)
    head, _ = fit_labels(vectors, [f"{answer} é\ud800\0" for answer in answers])
    again = Head.from_bytes(head.to_bytes())
    inputs = np.vstack([topics.draw(20)[0], topics.strangers(20)])
    assert again.choices == head.choices
    assert again.guess(inputs).answers == head.guess(inputs).answers
    assert np.array_equal(again.guess(inputs).scores, head.guess(inputs).scores)


def test_bytes_that_are_not_a_head_are_refused():
    data = fit_labels(np.eye(2), ["a", "b"])[0].to_bytes()
    newer, pickled = io.BytesIO(), io.BytesIO()
    np.savez(newer, format=99)
    np.savez(pickled, format=np.array([{}]))
    for bad in (b"", b"nonsense", data[:-30], newer.getvalue(), pickled.getvalue()):
        with pytest.raises(ValueError, match="cannot read this head"):
            Head.from_bytes(bad)


def test_bad_arrays_are_refused():
    with pytest.raises(ValueError, match="no row has an answer"):
        fit(np.eye(2), [None, None], ["seen", "seen"])
    with pytest.raises(ValueError, match="for each vector"):
        fit_labels(np.eye(2), ["a"])
    with pytest.raises(ValueError, match="finite numbers"):
        fit_labels([[np.nan, 0]], ["a"])
    with pytest.raises(ValueError, match="vectors of 2 numbers, not 3"):
        fit_labels(np.eye(2), ["a", "b"])[0].guess(np.eye(3))
