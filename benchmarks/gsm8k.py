"""Scores the learned gate on GSM8K, between recorded Mixtral-8x7B and GPT-4 answers.

    python -m benchmarks.gsm8k FOLDER

FOLDER holds gsm8k_responses.csv and contaminated_prompts.jsonl, from lm-sys/RouteLLM (Apache-2.0).
The questions are OpenAI's GSM8K. RouteLLM's exclusions and its grades are kept, though its grader
mishandles decimals. The record has no confidence and no finish reason, so the gate gets neither.

The gate is fitted in five folds and five shuffles, and intervals are resampled by question.
APGR is the area under the share of the weak-to-strong gap recovered, against the share of strong
calls; random is 0.5. RouteLLM's 0.622 is context and no rival: its router neither trained on these
questions nor saw the weak answer.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np

from benchmarks.banking77 import read_rows
from benchmarks.embeddings import embed
from tierline_policies.learned.gate import fit_gate
from tierline_policies.learned.gate_features import CheapAnswer

WEAK, STRONG = "mistralai/Mixtral-8x7B-Instruct-v0.1", "gpt-4-1106-preview"
FOLDS = SHUFFLES = 5
RESAMPLES = 2000
SKIP_BELOW = 0.3
MIN_CONFIDENCE = 0.5


# These two only choose the rows to leave out. The gate never sees them.
def is_cut_off(answer):
    return not re.search(r"####.*\d|[.!?]\s*\Z", answer)


def ends_in_decimal(answer):
    return bool(re.search(r"\.\d+\D*\Z", answer))


def read_questions(folder):
    lines = (folder / "contaminated_prompts.jsonl").read_text(encoding="utf-8").splitlines()
    left_out = {json.loads(line)["eval_prompt"] for line in lines}
    rows = read_rows(folder / "gsm8k_responses.csv")
    return [row for row in rows if row["prompt"] not in left_out]


def held_out_chances(rows, weak):
    """`before` and `after` by shuffle and question, from gates that never saw the question."""
    prompts = np.array([row["prompt"] for row in rows], object)
    cheap = np.array([CheapAnswer(row[f"{WEAK}_response"]) for row in rows], object)
    vectors = embed(list(prompts))
    before, after = np.empty((2, SHUFFLES, len(rows)))
    for seed in range(SHUFFLES):
        folds = np.random.default_rng(seed).permutation(len(rows)) % FOLDS
        for fold in range(FOLDS):
            train, test = folds != fold, folds == fold
            gate, _, _ = fit_gate(vectors[train], prompts[train], cheap[train], weak[train])
            before[seed, test] = gate.before(vectors[test], prompts[test])
            after[seed, test] = gate.after(vectors[test], prompts[test], cheap[test])
    return before, after


def apgr(chances, gains):
    """The lowest chances go to the strong tier first, and equal ones go together."""
    _, ranks, counts = np.unique(chances, return_inverse=True, return_counts=True)
    recovered = np.cumsum(np.bincount(ranks, gains)) / gains.sum()
    return np.trapezoid(np.append(0, recovered), np.append(0, np.cumsum(counts)) / len(gains))


def summary(shuffles, gains):
    each = [apgr(chances, gains) for chances in shuffles]
    resamples = np.random.default_rng(0).integers(len(gains), size=(RESAMPLES, len(gains)))
    means = [np.mean([apgr(row[at], gains[at]) for row in shuffles]) for at in resamples]
    low, high = np.quantile(means, [0.025, 0.975])
    return (
        f"APGR {np.mean(each):.3f} (95%: {low:.3f} to {high:.3f}; "
        f"shuffles {min(each):.3f} to {max(each):.3f})"
    )


def report(name, rows):
    weak, strong = (np.array([row[model] == "True" for row in rows]) for model in (WEAK, STRONG))
    print(f"{name}: {len(rows)} rows, weak {weak.mean():.1%} right, strong {strong.mean():.1%}")
    before, after = held_out_chances(rows, weak)
    skipped = before < SKIP_BELOW
    gains = strong.astype(float) - weak
    for stage, chances in (
        ("prompt and answer", after),
        ("prompt alone", before),
        # A skipped step has no answer to judge, and goes up ahead of all the others.
        ("two stages", np.where(skipped, before - 1, after)),
    ):
        print(f"  {stage}: {summary(chances, gains)}")
    sent_up = skipped | (after < MIN_CONFIDENCE)
    print(
        f"  skip_below {SKIP_BELOW}, min_confidence {MIN_CONFIDENCE}: "
        f"{np.where(sent_up, strong, weak).mean():.1%} right with {sent_up.mean():.1%} strong "
        f"calls (at random, {weak.mean() + sent_up.mean() * gains.mean():.1%} right); "
        f"{skipped.mean():.1%} skip the weak tier"
    )
    tenths = (after * 10).astype(int).ravel()
    miscalibration = np.abs(np.bincount(tenths, (after - weak).ravel())).sum() / after.size
    print(f"  calibration error after the answer, in ten bins: {miscalibration:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    rows = read_questions(parser.parse_args().folder)
    report("All", rows)
    cut_off, decimal = (
        np.array([check(row[f"{WEAK}_response"]) for row in rows])
        for check in (is_cut_off, ends_in_decimal)
    )
    print(
        f"Weak answers: {cut_off.sum()} are cut off, {decimal.sum()} end in a decimal, "
        f"{(cut_off & decimal).sum()} both"
    )
    report("Without them", [rows[index] for index in np.flatnonzero(~cut_off & ~decimal)])


if __name__ == "__main__":
    main()
