"""Times models at several thread counts for `tierline bench`, the way a worker runs them."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from tierline.base.errors import ConfigError
from tierline.engines.registry import read_tier
from tierline.project.project import Project
from tierline.wire.model import EngineError, ModelAnswer, ModelRequest
from tierline_workers.convert.files import resolve_model
from tierline_workers.llama.question import Question
from tierline_workers.model_worker.cores import CoreClaim, choose_waiting
from tierline_workers.model_worker.processor import this_processor
from tierline_workers.model_worker.served_model import ServedModel

_CONTEXT_TOKENS = 512
_OUTPUT_TOKENS = 32
_TICKET = (
    "My parcel was due on Monday, but the tracking page has not changed for a week, "
    "and I have now been charged twice for it. "
)
# Nothing in it repeats, since a reply that copies its prompt is guessed ahead, and seems quicker.
_PROMPT = _TICKET + (
    "I ordered a desk lamp and two shelves on the third of May, as a present for my sister, who "
    "moves house next Friday. Your confirmation promised delivery within four working days. When "
    "nothing came I rang the courier, whose agent could find no record of any such number and told "
    "me to ask the sender. Your chat window then closed on me after twenty minutes in a queue. "
    "Yesterday our bank statement showed a second payment of the same amount, which took the joint "
    "account overdrawn and cost us a fee. We have bought from this shop for six years without any "
    "trouble, so I would rather settle things than cancel. Please tell me where the goods are, "
    "when the extra money will be back, and whether you could send everything to her new address "
    "instead. Write a long and detailed reply."
)
_TRIES = 3
_LEAST_S, _MOST_S = 0.5, 10
# Fewer threads only get slower from there, and a large model would take minutes over them.
_HOPELESS_RATIO = 2.5
_NEAR_THE_BEST = 1.1


@dataclass(frozen=True)
class Choice:
    threads: int
    instances: int

    @property
    def cores(self) -> int:
        return self.threads * self.instances


def bench(config_path: Path | None, tier_name: str | None, model: str | None) -> dict[str, Any]:
    """Raises ConfigError."""
    cores = CoreClaim(this_processor())
    choose_waiting(own_cores=cores.take(cores.usable_cores))
    cores.release()
    results: list[dict[str, Any]] = []
    wanted = []
    models = {None: _named_model(model)} if model else _tiers(config_path, tier_name)
    for name, served in models.items():
        tier, runs = served.tier, _sweep(served, cores)
        threads = enough_threads({run["threads"]: run["step_ms"] for run in runs})
        named = {"tier": name, "engine": tier.engine, "model": tier.model}
        results.append(named | {"runs": runs, "knee_threads": threads})
        # An embedding is so brief that a core does more for a chat model.
        wanted.append(Choice(1 if tier.is_learned else threads, tier.instances))
    chosen = fit_together(wanted, cores.usable_cores)
    for result, choice in zip(results, chosen, strict=True):
        result |= asdict(choice)
    spare_cores = cores.usable_cores - sum(choice.cores for choice in chosen)
    return {"cores": cores.usable_cores, "spare_cores": spare_cores, "models": results}


def thread_counts(cores: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on, and all the cores."""
    steps = {base << shift for base in (1, 3) for shift in range(cores.bit_length())}
    return sorted({step for step in steps if step < cores} | {cores})


def enough_threads(step_ms_by_threads: Mapping[int, float]) -> int:
    """The fewest threads that come within 10% of the best time."""
    limit_ms = min(step_ms_by_threads.values()) * _NEAR_THE_BEST
    return min(threads for threads, ms in step_ms_by_threads.items() if ms <= limit_ms)


def fit_together(wanted: Sequence[Choice], cores: int) -> list[Choice]:
    """Takes threads from whoever has most, where the last adds least, until all fit or have one."""
    chosen = list(wanted)
    while sum(choice.cores for choice in chosen) > cores:
        widest = max(chosen, key=lambda choice: choice.threads)
        if widest.threads == 1:
            break
        chosen[chosen.index(widest)] = replace(widest, threads=widest.threads - 1)
    return chosen


def _tiers(config_path: Path | None, only: str | None) -> dict[str | None, ServedModel]:
    project = Project(config_path)
    if not project.config.worker_tiers:
        raise ConfigError("the config has no llama.cpp or learned tier; name a model with --model")
    names = project.config.worker_tiers if only is None else [only]
    return {name: ServedModel.of_tier(project, name, 1, _say) for name in names}


def _named_model(model: str) -> ServedModel:
    from tierline_workers.llama import native

    path = resolve_model(model, base_dir=Path.cwd(), progress=_say)
    with closing(native.Model(path)) as loaded:
        engine = "learned" if loaded.embeds else "llama.cpp"
    tier = read_tier({"engine": engine, "model": model, "price": {"usd_per_hour": 0}})
    return ServedModel(path, tier, 1)


def _sweep(model: ServedModel, cores: CoreClaim) -> list[dict[str, Any]]:
    model.tier = model.tier.model_copy(update={"context_tokens": _CONTEXT_TOKENS, "params": {}})
    runs: list[dict[str, Any]] = []
    for threads in reversed(thread_counts(cores.usable_cores)):
        _say(f"Timing {model.tier.model} with threads: {threads}")
        had_own_cores = bool(cores.take(threads))
        model.threads = threads
        model.load()
        runs.append({"threads": threads, **_best(_answers(model)), "had_own_cores": had_own_cores})
        model.unload()
        cores.release()
        if runs[-1]["step_ms"] > _HOPELESS_RATIO * min(run["step_ms"] for run in runs):
            break
    return runs[::-1]


def _answers(model: ServedModel) -> Iterator[ModelAnswer]:
    started_s, tier = time.monotonic(), model.tier
    for number in count(1):
        # A new start each time, so that none of it has been read before.
        messages = [
            {"role": "system", "content": f"{number}. You answer support tickets."},
            {"role": "user", "content": _PROMPT},
        ]
        if tier.is_learned:
            messages = [{"role": "user", "content": _TICKET}]
        request = ModelRequest(messages=messages, max_output_tokens=_OUTPUT_TOKENS)
        [(_, outcome)] = model.answer([Question(request, math.inf)])
        if isinstance(outcome, EngineError):
            raise ConfigError(f"{tier.model} cannot be timed: {outcome}")
        yield outcome
        if time.monotonic() - started_s > (_LEAST_S if number >= _TRIES else _MOST_S):
            return


def _best(answers: Iterator[ModelAnswer]) -> dict[str, float | None]:
    """The best of each figure, since whatever else runs can only slow a try."""
    reading, writing_ms = [], []
    for answer in answers:
        usage, timing = answer.usage, answer.timing
        assert usage is not None
        read_ms = timing.first_token_ms or timing.inference_ms
        reading.append((read_ms, usage.input_tokens - usage.cached_input_tokens))
        if usage.output_tokens > 1:
            writing_ms.append((timing.inference_ms - read_ms) / (usage.output_tokens - 1))
    read_ms, input_tokens = min(reading)
    token_ms = min(writing_ms, default=0)
    return {
        "input_tokens": input_tokens,
        "prefill_tokens_per_s": round(input_tokens / read_ms * 1000, 1),
        "decode_tokens_per_s": round(1000 / token_ms, 1) if token_ms else None,
        "first_token_ms": timing.first_token_ms and round(read_ms, 1),
        "step_ms": round(read_ms + token_ms * (_OUTPUT_TOKENS - 1), 1),
    }


def _say(line: str) -> None:
    print(line, file=sys.stderr)
