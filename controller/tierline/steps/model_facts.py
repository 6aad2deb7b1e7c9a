"""Gathers the facts that a policy decides a model step on."""

from dataclasses import replace
from typing import Any

from tierline.config.model import Config
from tierline.config.tier import Tier
from tierline.steps.attempts import Allowance
from tierline.steps.context import StepContext
from tierline.steps.model_call import ModelCall
from tierline.steps.pricing import InputSize
from tierline.steps.step import Place
from tierline.wire.model import ModelRequest
from tierline_policies.routing.facts import Facts, Path, TierFacts
from tierline_policies.routing.prediction import Leg, predict


def gather_facts(context: StepContext, place: Place, call: ModelCall, classes: list[str]) -> Facts:
    """`classes` are the step's data classes, after any redaction."""
    task, config, request, size = context.task, context.config, call.request, call.size
    allowance = Allowance()
    if task.has_latency_budget or "budget_left_usd" in context.policy.facts_tested:
        allowance = context.attempts.allowance(place)
    legs = _legs(context, place, request, size) if task.has_latency_budget else []
    configured = config_facts(config, task.tenant, classes, size.likely_tokens, size.images > 0)
    tiers = {}
    for name, tier in config.tiers.items():
        load = context.engines[name].load()
        depth = context.monitor.calls_in_flight(name) / (load.instances or tier.instances)
        tiers[name] = TierFacts(
            **configured[name],
            queue_depth=depth,
            server_queue_depth=load.server_queue_depth,
            kv_cache_use=load.kv_cache_use,
            path=_path(context, name, depth, legs) if legs else Path(),
            own_step=_path(context, name, depth, legs[:1]) if legs else Path(),
        )
    return Facts(
        workflow=task.workflow,
        step=place.name,
        kind=call.kind or _kind_of(request),
        tenant=task.tenant,
        feature=task.feature,
        data_class=next(iter(classes), None),
        other_data_class=classes[1] if len(classes) > 1 else None,
        redacted_from=context.data_classes if classes != context.data_classes else [],
        priority=task.priority,
        input_tokens=size.likely_tokens,
        max_output_tokens=request.max_output_tokens,
        tools=bool(request.tools),
        images=size.images > 0,
        has_choices=bool(call.choices),
        checked=call.is_checked,
        turn=call.turn,
        budget_left_usd=allowance.usd,
        left=allowance.path,
        tiers=tiers,
    )


def config_facts(
    config: Config, tenant: str, classes: list[str], input_tokens: int, images: bool
) -> dict[str, dict[str, Any]]:
    """For each tier, the fields of its `TierFacts` that the config settles."""
    return {
        name: {
            "bar": config.tier_bar(name, tenant, classes) or misfit(tier, input_tokens, images),
            "is_hardware": tier.is_hardware,
            "is_learned": tier.is_learned,
        }
        for name, tier in config.tiers.items()
    }


def misfit(tier: Tier, input_tokens: int, images: bool) -> str | None:
    if images and not tier.images:
        return "it takes no images (a tier that does has `images: true`)"
    if tier.context_tokens and input_tokens >= tier.context_tokens:
        return f"about {input_tokens} tokens do not fit its context"
    return None


def _kind_of(request: ModelRequest) -> str:
    if request.tools:
        return "plan"
    if (schema := request.output_schema) is None:
        return "generate"
    fields = list(schema.get("properties", {}).values())
    if len(fields) == 1 and isinstance(field := fields[0], dict):
        field = schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], field)
        if "enum" in field or "const" in field or field.get("type") == "boolean":
            return "classify"
    return "extract"


def _legs(context: StepContext, place: Place, request: ModelRequest, size: InputSize) -> list[Leg]:
    """This step, then those that followed it in a typical task."""
    usual = context.monitor.usual_steps(context.task.workflow)
    namesakes = [step.leg.output_tokens for step in usual if step.name == place.name]
    # With no history, an answer is taken to run to its cap.
    output_tokens = min(
        max(namesakes, default=request.max_output_tokens), request.max_output_tokens
    )
    legs = [Leg(list(context.config.tiers), size.likely_tokens, output_tokens)]
    position = int(place.scope.partition("[")[0]) if place.scope else place.position
    here = next((i for i, step in enumerate(usual) if step.position == position), len(usual))
    return legs + [step.leg for step in usual[here + 1 :]]


def _path(context: StepContext, name: str, depth: float, legs: list[Leg]) -> Path:
    is_remote = not context.config.tiers[name].has_workers
    measured = context.monitor.measurements().get(name)
    if measured is None:
        return predict(name, None, is_remote, legs)
    # A local model takes one call at a time, so its wait follows from the queue as it is now.
    queue_ms = measured.speed.queue_ms if is_remote else depth * measured.work_ms
    return predict(name, replace(measured.speed, queue_ms=queue_ms), is_remote, legs)
