"""Times speculative decoding on a step that copies its input, and on one that writes freely.

    python -m benchmarks.cpu_tier_speculation FOLDER

FOLDER is as for benchmarks.cpu_tier. Each guesser has its own instance, and they take turns on each
ticket. Times are of whole requests, with the step's instructions already read.
"""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import cpu_tier_stacks
from benchmarks.cpu_tier_steps import (
    add_shared_arguments,
    extractor,
    positive,
    read_tickets,
    writer,
)
from tierline_workers.models.context import BATCH_TOKENS, Context
from tierline_workers.models.files import resolve_model
from tierline_workers.models.speculation import look_up

STEPS = {"copying": extractor, "writing": writer}


def draft(context, length, tokens):
    """What a smaller model with the same tokenizer would write next."""
    for start in range(context.reuse(tokens), len(tokens), BATCH_TOKENS):
        context.read(tokens[start : start + BATCH_TOKENS])
    guesses = [int(context.logits().argmax())]
    while len(guesses) < length:
        context.read(guesses[-1:])
        guesses.append(int(context.logits().argmax()))
    return guesses


def compare(name, step, askers, tickets):
    seconds, texts = defaultdict(list), defaultdict(list)
    for ask in askers.values():
        ask(step.request("Hello").model_copy(update={"max_output_tokens": 8}))
    for index, ticket in enumerate(step.tickets[:tickets]):
        for guesser in list(askers)[:: -1 if index % 2 else 1]:
            started_s = time.perf_counter()
            texts[guesser].append(askers[guesser](step.request(ticket["text"])))
            seconds[guesser].append(time.perf_counter() - started_s)
    for guesser, times in seconds.items():
        gains = [plain / own for plain, own in zip(seconds["none"], times, strict=True)]
        same = sum(a == b for a, b in zip(texts["none"], texts[guesser], strict=True))
        print(
            f"{name}, {guesser}: median {median(times) * 1000:.0f} ms, "
            f"{median(gains):.2f} times as fast ({min(gains):.2f} to {max(gains):.2f}), "
            f"{same} of {len(times)} answers the same",
            flush=True,
        )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_shared_arguments(parser)
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-tokens", type=positive, default=3)
    parser.add_argument("--tickets", type=positive, default=8)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    arguments = parser.parse_args(argv)
    try:
        tickets = read_tickets(arguments.folder, arguments.split)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing; name the folder that holds Banking77")
    path, draft_path = (
        resolve_model(model, base_dir=Path.cwd(), progress=print)
        for model in (arguments.model, arguments.draft_model)
    )
    small = Context(
        draft_path, context_tokens=cpu_tier_stacks.CONTEXT_TOKENS, threads=arguments.threads
    )
    guessers = {
        "none": None,
        "prompt lookup": look_up,
        "draft model": partial(draft, small, arguments.draft_tokens),
    }
    with closing(small), ExitStack() as resources:
        askers = {
            name: resources.enter_context(
                cpu_tier_stacks.tierline(path, arguments.threads, guess=guess)
            )
            for name, guess in guessers.items()
        }
        for name in arguments.steps:
            compare(name, STEPS[name](tickets), askers, arguments.tickets)


if __name__ == "__main__":
    main()
