"""Times a classification on Tierline's CPU tier, stock llama-cpp-python and llama-server.

    python -m benchmarks.cpu_tier FOLDER

FOLDER holds Banking77 (PolyAI, CC BY 4.0): test.csv, dev.csv, fewshot_231.csv and categories.json.
There are four steps, each with about 580 tokens of its own instructions. In the repeated case each
step has an instance to itself; in the interleaved case the steps take turns on one. Each ticket
goes to every stack and case before the next, since a machine's speed drifts from second to second.
No instance sees a ticket twice, and the first reading of each step's instructions is not timed.

llama-server has a slot for each step, which makes the two cases alike, so it runs one. conda-forge
builds it for any processor, and pip builds llama-cpp-python for this one: that is in its ratio too.
"""

import argparse
import json
import os
import random
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median

from benchmarks import cpu_tier_stacks
from benchmarks.cpu_tier_steps import classifiers, read_tickets
from tierline_workers.convert.files import resolve_model

STACKS = {
    "tierline": cpu_tier_stacks.tierline,
    "no-shortcuts": partial(cpu_tier_stacks.tierline, skips_forced=False),
    "llama-cpp-python": cpu_tier_stacks.stock,
    "llama-server": cpu_tier_stacks.llama_server,
}
CASES = ("repeated", "interleaved")
# Left out when both cases run, to keep a run to a few minutes.
REDUNDANT = {("no-shortcuts", "interleaved"), ("llama-server", "repeated")}
# It reads each prompt in full, which takes seconds, so it gets one ticket a step.
ALWAYS_COLD = ("llama-cpp-python", "interleaved")


@dataclass(frozen=True)
class Result:
    seconds: float
    label: str | None


def classify(ask, step, ticket_index):
    request = step.request(step.tickets[ticket_index]["text"])
    started_s = time.perf_counter()
    text = ask(request)
    seconds = time.perf_counter() - started_s
    try:
        return Result(seconds, json.loads(text)["value"])
    except ValueError:  # cut off by the token cap
        return Result(seconds, None)


def open_runs(resources, stacks, cases, steps, path, threads):
    """For each stack and case, what answers each step, with its instructions read."""
    runs = {}
    for stack, case in product(stacks, cases):
        if len(cases) > 1 and (stack, case) in REDUNDANT:
            continue
        try:
            askers = [
                resources.enter_context(STACKS[stack](path, threads))
                for _ in range(len(steps) if case == "repeated" else 1)
            ]
        except cpu_tier_stacks.Unavailable as error:
            print(f"Skipping {stack}: {error}", flush=True)
            continue
        runs[stack, case] = list(islice(cycle(askers), len(steps)))
        if (stack, case) != ALWAYS_COLD:
            for ask, step in zip(runs[stack, case], steps, strict=True):
                ask(step.request("Hello").model_copy(update={"max_output_tokens": 1}))
    return runs


def measure(runs, steps, tickets):
    results = {name: {} for name in runs}
    order, shuffler = list(runs), random.Random(0)
    for ticket_index, (index, step) in product(range(tickets), enumerate(steps)):
        shuffler.shuffle(order)
        for name in order:
            if name != ALWAYS_COLD or ticket_index == 0:
                results[name][index, ticket_index] = classify(runs[name][index], step, ticket_index)
    return results


def ratios(results, baseline, step_index=None):
    """One's time over the other's, on the tickets that both ran: the median, and of the sums."""
    pairs = [
        (results[key].seconds, baseline[key].seconds)
        for key in results
        if key in baseline and step_index in (None, key[0])
    ]
    total_s, baseline_s = map(sum, zip(*pairs, strict=True))
    return f"{median(own / other for own, other in pairs):.2f} ({total_s / baseline_s:.2f})"


def print_times(results, steps):
    print("Ratios of time: the median over tickets, and in brackets that of the totals")
    print(f"{'Stack':<18}{'Case':<13}{'Tickets':>8}{'Median ms':>11}{'Over Tierline':>16}")
    for (stack, case), timed in results.items():
        ours = results.get(("tierline", case))
        over = ratios(timed, ours) if ours else ""
        median_ms = median(result.seconds for result in timed.values()) * 1000
        print(f"{stack:<18}{case:<13}{len(timed):>8}{median_ms:>11.0f}{over:>16}")
    for stack in STACKS:
        repeated, interleaved = (results.get((stack, case)) for case in CASES)
        if repeated and interleaved:
            each = ", ".join(ratios(interleaved, repeated, i) for i in range(len(steps)))
            print(f"{stack}, interleaved over repeated, by step: {each}")


def print_accuracy(results, steps):
    ours = results.get(("tierline", "repeated"))
    for (stack, case), answers in results.items():
        right = sum(a.label == steps[i].tickets[n]["gold"] for (i, n), a in answers.items())
        line = f"{stack}, {case}: {right} of {len(answers)} right"
        if ours and answers is not ours:
            same = sum(answer.label == ours[key].label for key, answer in answers.items())
            line += f", {same} the same as tierline's repeated"
        print(line)


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; give 1 or more")
    return number


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--split", choices=("test", "dev"), default="test")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--tickets", type=positive, default=8, help="for each step and case")
    size.add_argument(
        "--accuracy",
        type=positive,
        metavar="TICKETS",
        help="compare only the answers, on this many tickets a step",
    )
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=list(STACKS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args(argv)
    try:
        steps = classifiers(arguments.folder, read_tickets(arguments.folder, arguments.split))
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing; name the folder that holds Banking77")
    tickets = arguments.accuracy or arguments.tickets
    if tickets > (most := min(len(step.tickets) for step in steps)):
        parser.error(f"{arguments.split}.csv has only {most} tickets for one step; ask for fewer")

    path = resolve_model(arguments.model, base_dir=Path.cwd(), progress=print)
    print(f"{path.name}, {arguments.split}.csv, {arguments.threads} of {os.cpu_count()} CPUs")
    if "llama-server" in arguments.stacks:
        print("llama-server", *cpu_tier_stacks.SERVER_FLAGS, flush=True)
    cases = ["repeated"] if arguments.accuracy else list(dict.fromkeys(arguments.cases))
    with ExitStack() as resources:
        runs = open_runs(resources, arguments.stacks, cases, steps, path, arguments.threads)
        results = measure(runs, steps, tickets)
    if not arguments.accuracy:
        print_times(results, steps)
    print_accuracy(results, steps)


if __name__ == "__main__":
    main()
