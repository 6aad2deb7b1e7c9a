"""Measures what model pools save: shared weights, warming, pinning, unloading and batching.

    python -m benchmarks.pools [memory] [warming] [pinning] [unloading] [batching]

Each figure is a ratio within one run. All but warming use real model workers on a real Redis,
asked as a runner asks them. It needs Linux, and cores that nothing else is using.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

from tests.support.cluster import SMALL_MODEL, eventually, local_tier, throwaway_servers
from tests.support.pools import Pools, learned_tier, question
from tierline.engines.registry import read_tier
from tierline_workers.convert.files import resolve_model
from tierline_workers.llama.question import Question
from tierline_workers.model_worker.cores import PIN_CORES
from tierline_workers.model_worker.processor import this_processor
from tierline_workers.model_worker.served_model import ServedModel

MIB = 2**20
CONTEXT_TOKENS = 2048
TICKETS = [
    "My card has still not arrived.",
    "Why was I charged a fee for taking out cash abroad?",
    "I cannot log in since I changed my phone.",
    "The transfer that I sent on Monday is not in my landlord's account.",
]
TOPIC = {
    "type": "object",
    "properties": {"topic": {"enum": ["card", "fee", "login", "transfer"]}},
    "required": ["topic"],
}
RIVALRY_S = 4
OPENMP_SPINS = "300000"


def chat_tier(model, **more):
    return local_tier(model=model, context_tokens=CONTEXT_TOKENS) | more


def pss_mib(pools, *names):
    return sum(pools.process(name).memory_full_info().pss for name in names) / MIB


def memory(open_pools, model):
    with open_pools(chat=chat_tier(model, instances=2)) as pools:
        pools.add(one="chat")
        one_mib, one_weights = pss_mib(pools, "one"), pools.weights("one")
        pools.add(two="chat")
        two_mib, two_weights = (
            pss_mib(pools, "one", "two"),
            pools.weights("one") + pools.weights("two"),
        )
    weights_mib = [sum(m.pss for m in maps) / MIB for maps in (one_weights, two_weights)]
    show("memory (PSS), two workers / one", two_mib, one_mib, "MiB")
    show("  of which weights", weights_mib[1], weights_mib[0], "MiB")


def first_and_later_ms(path, warm):
    """In a new process. The same prompt comes first and later, with others in between."""
    model = ServedModel(path, read_tier(chat_tier(str(path))), 1)
    model.load(warm=warm)
    times_ms = []
    for number in range(4):
        request = question(TICKETS[0], 16, output_schema=TOPIC, wants_confidence=True)
        request.messages.insert(0, {"role": "system", "content": f"{number}. Name the topic."})
        started_s = time.perf_counter()
        list(model.answer([Question(request, 60)]))
        times_ms.append((time.perf_counter() - started_s) * 1000)
    return times_ms[0], median(times_ms[1:])


def warming(open_pools, model):
    path = resolve_model(model, base_dir=Path.cwd())
    orders = [(path, warm) for _ in range(3) for warm in (False, True)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        results = processes.starmap(first_and_later_ms, orders, chunksize=1)
    for name, tries in (("not warmed", results[::2]), ("warmed", results[1::2])):
        first_ms, later_ms = sorted(tries, key=lambda each: each[0] / each[1])[1]
        show(f"first answer / later ones, {name}", first_ms, later_ms, "ms")


def steps_per_minute(open_pools, model, threads, **env):
    """Of two tiers together, each asked without a pause."""
    tier = chat_tier(model, threads=threads)
    with open_pools(a=tier, b=tier) as pools:
        pools.env = {k: v for k, v in pools.env.items() if "OMP_" not in k} | env
        # In turn, since two that warm up at once would already be fighting.
        pools.add(a="a")
        pools.add(b="b")

        def keep_asking(name):
            started_s = time.perf_counter()
            for done in count(1):
                pools.ask(name, question(f"{done}. Write a long reply. {TICKETS[0]}", 8))
                if (spent_s := time.perf_counter() - started_s) > RIVALRY_S:
                    return done / spent_s * 60

        with ThreadPoolExecutor() as threads:
            return sum(threads.map(keep_asking, "ab"))


def pinning(open_pools, model):
    rate, cores = partial(steps_per_minute, open_pools, model), this_processor().usable_cores
    pinned = rate(None, **{PIN_CORES: "on"})
    stock = rate(cores, **{PIN_CORES: "off", "GOMP_SPINCOUNT": OPENMP_SPINS})
    sharing = rate(cores)
    show("two tiers, pinned / each on every core, spinning", pinned, stock, "steps a minute")
    show("two tiers, pinned / each on every core, sharing", pinned, sharing, "steps a minute")


def unloading(open_pools, model):
    with open_pools(chat=chat_tier(model, unload_after="1s")) as pools:
        pools.add(one="chat")
        numbers = count()

        def ask_ms():
            started_s = time.perf_counter()
            pools.ask("chat", question(f"{next(numbers)}. Write a long reply. {TICKETS[0]}", 8))
            return (time.perf_counter() - started_s) * 1000

        loaded_ms = median(ask_ms() for _ in range(3))
        loaded_mib, unloaded_mib, reload_ms = pss_mib(pools, "one"), [], []
        for times in (1, 2, 3):
            eventually(lambda times=times: pools.log("one").count("unloaded the") == times)
            unloaded_mib.append(pss_mib(pools, "one"))
            reload_ms.append(ask_ms())
    show("memory (PSS), unloaded / loaded", median(unloaded_mib), loaded_mib, "MiB")
    show("a step that loads / one that need not", median(reload_ms), loaded_ms, "ms")


def batching(open_pools, model):
    texts = [f"{ticket} Order {number}." for number in range(24) for ticket in TICKETS]
    with open_pools(learned=learned_tier()) as pools:
        pools.add(one="learned")

        def busy_ms(callers):
            with ThreadPoolExecutor(callers) as threads:
                answers = threads.map(lambda text: pools.ask("learned", question(text)), texts)
                return sum(answer.timing.inference_ms for answer in answers) / len(texts)

        single_ms, batched_ms = zip(*[(busy_ms(1), busy_ms(16)) for _ in range(3)], strict=True)
    show("busy time a text, one caller / sixteen", median(single_ms), median(batched_ms), "ms")


def show(name, numerator, denominator, unit):
    figures = f"{numerator:.1f} / {denominator:.1f} {unit}"
    print(f"{name}: {numerator / denominator:.2f} ({figures})", flush=True)


PARTS = {part.__name__: part for part in (memory, warming, pinning, unloading, batching)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--model", default=SMALL_MODEL, help="a hub name, or an absolute path")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; use {', '.join(PARTS)}")
    with (
        tempfile.TemporaryDirectory() as scratch,
        throwaway_servers(Path(scratch, "state")) as servers,
    ):

        @contextmanager
        def open_pools(**tiers):
            with Pools(servers, Path(tempfile.mkdtemp(dir=scratch)), **tiers) as pools:
                yield pools

        for name in arguments.parts or PARTS:
            PARTS[name](open_pools, arguments.model)


if __name__ == "__main__":
    main()
