"""The learned tier on Banking77's stream, with and without a floor.

    python -m benchmarks.learning FOLDER

FOLDER holds test.csv, dev.csv, fewshot_231.csv and categories.json. Texts and labels are PolyAI's
(PolyAI-LDN/task-specific-datasets, CC BY 4.0), and the recorded GPT-4 answers are from
stogiannidis/OCaTS (MIT). Each ticket is a task of the real step loop, SQL and trainer, in one
process, with MiniLM's embeddings cached. The trainer has its turn after every tenth task.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, stdev
from unittest.mock import patch

from benchmarks.banking77 import read_rows
from benchmarks.embeddings import embed
from tests.support.cluster import throwaway_servers
from tests.support.learning_rig import LearningRig
from tierline.local import postgres
from tierline_policies.routing.answers import choices_in

FLOOR = {"floor": {"min_accuracy": 0.83}}
TASKS_A_TURN = 10


@dataclass(frozen=True)
class Scenario:
    rule: dict
    labelled_share: float = 0
    delays: tuple[int, int] = (1, 100)
    """The least and the most tasks that run before a label comes."""


SCENARIOS = {
    # The threshold was chosen on dev.csv.
    "no-labels": Scenario({"min_confidence": 0.42}),
    "census": Scenario(FLOOR, 1),
    "late": Scenario(FLOOR, 1, (500, 1000)),
    "tenth": Scenario(FLOOR, 0.1),
}


def examples_config(data):
    examples = {"file": str(data / "fewshot_231.csv"), "label": "label_name"}
    return {"examples": {"classify": examples}}


def run(servers, folder, data, rows, scenario, seed, vectors):
    """For each ticket, whether its answer was right, and its calls to GPT-4."""
    chance = random.Random(seed)
    rows = chance.sample(rows, len(rows))
    choices = json.loads((data / "categories.json").read_text())
    recorded = {row["text"]: row["gpt4"] for row in rows}
    # A recorded answer outside the list would only be given again, so it is not repaired.
    rules = [{"route": ["learned", "frontier"], "repairs": 0} | scenario.rule]
    source = "census" if scenario.labelled_share == 1 else "sample"
    due, right, calls, certified_at = defaultdict(list), [], [], None
    folder.mkdir()
    with LearningRig(
        servers, folder, rules, recorded.get, embed=vectors, learning=examples_config(data)
    ) as rig:
        frontier = rig.engines["frontier"]
        for index, row in enumerate(rows):
            before = frontier.calls
            task_id, answer = rig.ask({"text": row["text"], "choices": choices})
            right.append(answer == row["gold"])
            calls.append(frontier.calls - before)
            if certified_at is None and scenario.labelled_share and not calls[-1]:
                certified_at = index
            if chance.random() < scenario.labelled_share:
                due[index + chance.randint(*scenario.delays)].append((task_id, row["gold"]))
            for task_id, label in due.pop(index, []):
                rig.label(task_id, label, source)
            if index % TASKS_A_TURN == TASKS_A_TURN - 1:
                rig.learn()
        problem = rig.value("SELECT max(problem) FROM tierline.learners")
        assert problem is None, problem
        trials = rig.sql(
            "SELECT starts_after, threshold, state, progress FROM tierline.trials ORDER BY id"
        )
    return right, calls, certified_at, trials


def cached_vectors(data, rows):
    choices = json.loads((data / "categories.json").read_text())
    names = choices_in({"properties": {"value": {"enum": choices}}}).values()
    texts = [row["text"] for row in rows] + [name.words for name in names]
    texts += [row["text"].strip() for row in read_rows(data / "fewshot_231.csv")]
    known = dict(zip(texts, embed(texts), strict=True))
    return lambda wanted: [known[text] for text in wanted]


def stream(data, which):
    rows = read_rows(data / f"{which}.csv")
    examples = {row["text"] for row in read_rows(data / "fewshot_231.csv")}
    return [row for row in rows if which == "test" or row["text"] not in examples]


def run_alone(data, which, scenario, seed):
    rows = stream(data, which)
    with (
        tempfile.TemporaryDirectory() as scratch,
        # Nothing here is timed.
        patch.dict(postgres._SETTINGS, fsync="off"),
        throwaway_servers(Path(scratch, "state")) as servers,
    ):
        vectors = cached_vectors(data, rows)
        return run(servers, Path(scratch, "project"), data, rows, scenario, seed, vectors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS)
    parser.add_argument("--rows", choices=["test", "dev"], default="test")
    parser.add_argument("--shuffles", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--trials", action="store_true", help="list each run's trials")
    arguments = parser.parse_args()
    data, seeds = arguments.folder.resolve(), range(arguments.shuffles)
    rows = stream(data, arguments.rows)
    cached_vectors(data, rows)
    third = len(rows) - len(rows) // 3
    print(f"GPT-4 alone: {mean(row['gpt4'] == row['gold'] for row in rows):.2%} right")
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = {
            name: [pool.submit(run_alone, data, arguments.rows, SCENARIOS[name], s) for s in seeds]
            for name in arguments.scenario or SCENARIOS
        }
        for name, futures in runs.items():
            figures = []
            for seed, future in enumerate(futures):
                right, calls, certified_at, trials = future.result()
                figures.append([mean(p) for p in (right, calls, right[third:], calls[third:])])
                since = f", certified at task {certified_at}" if certified_at else ""
                print(
                    f"  {name} {seed}: {_say(f'{f:.2%}' for f in figures[-1])}{since}", flush=True
                )
                for trial in trials if arguments.trials else []:
                    print("   ", trial)
            columns = list(zip(*figures, strict=True))
            spread = [stdev(column) if len(column) > 1 else 0 for column in columns]
            means = (f"{mean(c):.2%} (sd {s:.2%})" for c, s in zip(columns, spread, strict=True))
            print(f"{name}: {_say(means)}", flush=True)


def _say(figures):
    return "{} right with {} of calls; last third {} with {}".format(*figures)


if __name__ == "__main__":
    main()
