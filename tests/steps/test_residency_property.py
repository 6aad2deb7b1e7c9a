"""No call leaves its regions or its tenant's tiers, whatever the policy, facts and faults."""

import json
import random
from collections import Counter
from contextlib import nullcontext, suppress
from uuid import uuid4

import openai

from tierline import StepError, tool, workflow
from tierline.engines.registry import ConfigFile
from tierline.steps.acceptance import Acceptance
from tierline.steps.attempts import Allowance, Refused
from tierline.steps.effects import Effects
from tierline.steps.execution import Execution
from tierline.steps.step import Parked, Task
from tierline.wire.model import EngineError, Load, ModelAnswer, ToolCall
from tierline.workflows.execute import execute
from tierline_policies.routing.facts import Path
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.reasons import Reason

REGIONS = ["eu", "us", "onprem"]
CLASSES = ["pii", "health", "public"]
TIERS = ["t0", "t1", "t2", "t3"]
TENANTS = ["a", "b", "c"]
CASES = 1000


def some(rng, items, least=0):
    return rng.sample(items, rng.randint(least, len(items)))


def maybe(rng, **values):
    return {name: value for name, value in values.items() if rng.random() < 0.5}


def random_config(rng):
    prices = [{"usd_per_hour": 1}, {"input_usd_per_mtok": 1, "output_usd_per_mtok": 1}]
    tier = {"engine": "openai", "model": "m", "base_url": "http://127.0.0.1/v1", "retries": 1}
    return {
        "workflows": "w",
        "tiers": {
            name: tier | {"region": rng.choice([*REGIONS, None]), "price": rng.choice(prices)}
            for name in TIERS
        },
        "residency": {name: some(rng, REGIONS, 1) for name in CLASSES},
        "tenants": {name: {"tiers": some(rng, TIERS, 1)} for name in some(rng, ["a", "b", "*"])},
        "redactions": [{"of": name, "to": "public"} for name in some(rng, CLASSES)],
    } | maybe(rng, default_data_class=rng.choice(CLASSES))


def random_policy(rng):
    def fallback():
        return {tier: some(rng, TIERS, 1) for tier in some(rng, TIERS)}

    def rule(when):
        return {"when": when, "route": some(rng, [*TIERS, "gone"], 1)} | maybe(
            rng,
            fallback=fallback(),
            judge={"tier": rng.choice(TIERS)},
            min_confidence=0.5,
            repairs=2,
            out_of_money=rng.choice(["fail", "local", "local", "wait"]),
        )

    whens = [
        maybe(rng, tenant=some(rng, TENANTS, 1), data_class=some(rng, CLASSES, 1)) for _ in "12"
    ]
    return {"name": "p", "fallback": fallback(), "rules": [rule(when) for when in [*whens, {}]]}


class Chaos:
    """A journal and engines that refuse and fail at random, and note what is really sent."""

    def __init__(self, rng):
        self.rng = rng
        self.attempts = {}
        self.sent = []

    def __getattr__(self, name):
        return lambda *arguments, **options: None

    def tracing(self, attempt):
        return nullcontext()

    def recorded(self):
        return {}

    def load(self):
        return Load()

    def allowance(self, place):
        return Allowance(path=Path(hops=self.rng.choice([0, 5])))

    def hold(self, step, attempt):
        roll = self.rng.random()
        if roll < 0.15 and attempt.tier:
            raise Refused(self.rng.choice([Reason.DOWN, Reason.FULL]), "no")
        if roll < 0.3 and attempt.hold_usd:
            raise Refused(Reason.OVERFLOW_CAP if roll < 0.2 else Reason.CAP, "no")
        self.attempts[str(attempt.id)] = attempt

    def engine(self, tier):
        chaos = self

        class Engine:
            load = self.load

            def call(self, request, *, attempt_id, timeout_s):
                chaos.sent.append((tier, request.model_dump_json(), chaos.attempts[attempt_id]))
                return chaos.answer(request)

        return Engine()

    def answer(self, request):
        rng = self.rng
        if rng.random() < 0.3:
            raise EngineError(
                rng.choice(["down", "server_error"]), "no", retryable=rng.random() < 0.5
            )
        if request.output_schema:
            return ModelAnswer(text=json.dumps({"accept": rng.random() < 0.5}))
        if request.tools and rng.random() < 0.5:
            return ModelAnswer(tool_calls=[ToolCall(id="1", name="reach", arguments="{}")])
        return ModelAnswer(text=rng.choice(["good", "bad"]), confidence=rng.random())


def run_case(seed):
    rng = random.Random(seed)
    written, chaos = random_config(rng), Chaos(rng)
    tenant, tool_region = rng.choice(TENANTS), rng.choice([*REGIONS, None])
    declared, submitted = rng.choice([None, *CLASSES]), rng.choice([None, None, *CLASSES])
    tool_calls = []

    @tool(remote=True, region=tool_region)
    def reach() -> str:
        tool_calls.append(1)
        return "SECRET"

    def is_good(text):
        return text == "good"

    @workflow(data_class=declared)
    def job(run, _):
        for step in (
            lambda: run.ask("plain", "SECRET", check=is_good),
            lambda: run.ask("redacted", "[name]", check=is_good, redacted_as="public"),
            lambda: run.agent("agent", "SECRET", tools=[reach], check=is_good, max_turns=2),
            lambda: run.call(reach),
            lambda: (
                seed % 10
                or run.openai_client("own").chat.completions.create(
                    model="any", messages=[{"role": "user", "content": "SECRET"}]
                )
            ),
        ):
            with suppress(StepError, openai.APIStatusError):
                step()

    task = Task(uuid4(), None, "job", tenant, "f", submitted, {}, has_latency_budget=seed % 2)
    engines = {tier: chaos.engine(tier) for tier in TIERS}
    config, policy = ConfigFile.model_validate(written), Policy.model_validate(random_policy(rng))
    hooks = {"acceptance": Acceptance, "effects": Effects()}
    with suppress(Parked):
        execute(job, Execution(task, config, policy, engines, chaos, declared, **hooks))

    # The rules, worked out again from the config as it was written.
    classes = {declared or written.get("default_data_class"), submitted} - {None}
    lowered = {"public", *(rule["of"] for rule in written["redactions"])}
    access = written["tenants"].get(tenant) or written["tenants"].get("*") or {"tiers": TIERS}

    def may_go(region, names):
        return all(region in written["residency"][name] for name in names)

    for tier, text, _ in chaos.sent:
        is_redacted = "SECRET" not in text and classes and classes <= lowered
        assert may_go(written["tiers"][tier]["region"], ["public"] if is_redacted else classes), (
            seed
        )
        assert tier in access["tiers"], seed
    assert not tool_calls or may_go(tool_region, classes), seed
    return chaos.sent if classes else []


def test_no_call_goes_outside_residency_or_tenant_access():
    paths = Counter()
    for seed in range(CASES):
        for _, _, attempt in run_case(seed):
            paths[attempt.role] += 1
            paths["overflow"] += attempt.is_overflow
            paths["retry"] += attempt.reason.startswith("retry")
            paths["fallback"] += "could not serve" in attempt.reason
            paths["no money"] += "was not asked" in attempt.reason
    # The property means nothing unless each kind of call was made with classed data.
    assert len(paths) == 7
    assert min(paths.values()) >= 10, paths
