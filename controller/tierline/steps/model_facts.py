"""Gathers the facts that a policy decides a model step on."""

from typing import Any

from tierline.config.model import Config
from tierline.config.tier import Tier
from tierline.steps.attempts import Allowance
from tierline.steps.context import StepContext
from tierline.steps.model_call import ModelCall
from tierline.steps.step import Place
from tierline.wire.model import ModelRequest
from tierline_policies.routing.facts import Facts, TierFacts
from tierline_policies.routing.prediction import Leg, predict


def gather_facts(context: StepContext, place: Place, call: ModelCall, classes: list[str]) -> Facts:
    """`classes` are the step's data classes, after any redaction."""
    task, config, request, size = context.task, context.config, call.request, call.size
    allowance = Allowance()
    if task.has_latency_budget or "budget_left_usd" in context.policy.facts_tested:
        allowance = context.attempts.allowance(place)
    legs = _legs(context, place, call) if task.has_latency_budget else []
    configured = config_facts(config, task.tenant, classes, size.likely_tokens, size.images > 0)
    tiers = {}
    for name, tier in config.tiers.items():
        load = context.engines[name].load()
        depth = context.monitor.calls_in_flight(name) / (load.instances or tier.instances)
        known = configured[name]
        if legs:
            speed, is_remote = context.monitor.measurements().get(name), not tier.has_workers
            known["path"] = predict(name, speed, is_remote, depth, legs)
            known["own_step"] = predict(name, speed, is_remote, depth, legs[:1])
        tiers[name] = TierFacts(
            **known,
            queue_depth=depth,
            server_queue_depth=load.server_queue_depth,
            kv_cache_use=load.kv_cache_use,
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


def _legs(context: StepContext, place: Place, call: ModelCall) -> list[Leg]:
    """This step, then those that followed it in a typical task."""
    usual, cap = context.monitor.usual_steps(context.task.workflow), call.request.max_output_tokens
    # With no history, an answer is taken to run to its cap.
    longest = max((leg.output_tokens for leg in usual if leg.name == place.name), default=cap)
    position = int(place.scope.partition("[")[0]) if place.scope else place.position
    tiers = list(context.config.tiers)
    own = Leg(position, place.name, tiers, call.size.likely_tokens, min(longest, cap))
    here = next((i for i, leg in enumerate(usual) if leg.position == position), len(usual))
    return [own, *usual[here + 1 :]]
