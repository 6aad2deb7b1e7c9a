"""The finance relations worked out plainly from what happened, with none of Tierline's code."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal

USD_PER_MTOK = {"cheap": ("0.1", "0.1", "0.4"), "frontier": ("2", "0.5", "8")}
MODELS = {"cheap": "small", "frontier": "big"}
STRONGEST_FIRST = ["reopened", "unresolved", "corrected", "resolved", "redone"]


@dataclass
class Task:
    key: str
    tenant: str
    feature: str
    workflow: str
    steps: list
    resolved: bool | None
    value_usd: int | None
    returns: str | None
    submitted_at: datetime
    redo_of: "Task | None" = None
    finished_at: datetime | None = None
    records: list = field(default_factory=list)

    @property
    def original(self):
        return self.redo_of.original if self.redo_of else self


def token_cost(tier, step):
    plain, cached, output = map(Decimal, USD_PER_MTOK[tier])
    read, written = step["tokens"]
    return ((read - step["cached"]) * plain + step["cached"] * cached + written * output) / 10**6


def calls_of(task):
    """Each call that its script leads to, and whether the task fails."""
    calls = []
    for step in task.steps if task.finished_at else []:
        if "tool" in step:
            calls.append({"step": "look_up", "kind": "tool", "cost": Decimal("0.001")})
            continue
        route = ["frontier"] if step["name"] == "hard" else ["cheap", "frontier"]
        for tier in route:
            is_rejected = tier in step["rejected_by"]
            calls.append(
                {
                    "step": step["name"],
                    "tier": tier,
                    "kind": "model",
                    "cost": token_cost(tier, step),
                    "script": step,
                    "answer": "rejected" if is_rejected else "accepted",
                    "is_first": tier == route[0],
                    "is_final": not is_rejected or tier == route[-1],
                }
            )
            if not is_rejected:
                break
        else:
            return calls, True
    return calls, False


def verdict(tries, now):
    """Outcome, whether by silence, whether reworked, and value."""
    said = []
    for task in tries:
        said += [(r["at"], 1, r.get("event"), r.get("value_usd")) for r in task.records]
        if task is not tries[0]:
            said.append((task.submitted_at, 0, "redone", None))
        if task.finished_at and calls_of(task)[1]:
            said.append((task.finished_at, 0, "unresolved", None))
        elif task.finished_at and task.resolved is not None:
            own = "resolved" if task.resolved else "unresolved"
            said.append((task.finished_at, 0, own, task.value_usd))
    events = sorted((at, rank, -STRONGEST_FIRST.index(e), e) for at, rank, e, _ in said if e)
    values = sorted((at, rank, -usd) for at, rank, _, usd in said if usd is not None)
    last, newest = events[-1][-1] if events else "redone", tries[-1]
    is_silent = bool(
        last == "redone"
        and newest.workflow == "quiet"
        and newest.finished_at
        and newest.finished_at + timedelta(days=3) <= now
    )
    outcome = {"resolved": "resolved", "corrected": "resolved", "redone": "pending"}.get(last)
    return (
        "resolved" if is_silent else outcome or "unresolved",
        is_silent,
        any(e[-1] in ("corrected", "reopened", "redone") for e in events),
        -values[-1][-1] if values else None,
    )


def cause_of_rework(task, named=None):
    calls, has_failed = calls_of(task)
    ran = {call["step"] for call in calls}
    named = named if named in ran else None
    complaints = [r for r in task.records if r.get("step") in ran]
    if complaints and not named:
        named = min(complaints, key=lambda r: (-r["at"].timestamp(), r["step"]))["step"]
    tier_of = {call["step"]: call["tier"] for call in calls if call["kind"] == "model"}
    step = named or (None if has_failed else task.returns) or next(reversed(tier_of), None)
    return (step, tier_of.get(step)) if named or task.finished_at else (None, None)


def ratio(part, whole):
    return (Decimal(part) / whole).quantize(Decimal("1e-12"), ROUND_HALF_UP) if whole else None


def recompute(tasks, zone, now, minute_usd):
    """Relation -> key -> column -> value. A column that is not there is 0."""
    sums = defaultdict(lambda: defaultdict(Counter))
    for first in (task for task in tasks if not task.redo_of):
        tries = [task for task in tasks if task.original is first]
        outcome, is_silent, is_reworked, value_usd = verdict(tries, now)
        day = first.submitted_at.astimezone(zone).date()
        group = (day, first.tenant, first.feature, first.workflow)
        unit = sums["cost_per_resolved_task"][group]
        unit.update(
            tasks=1,
            finished=bool(first.finished_at),
            resolved=outcome == "resolved",
            resolved_by_silence=is_silent,
            resolved_first_time=outcome == "resolved" and not is_reworked,
            pending=outcome == "pending",
            failed=calls_of(first)[1],
            reworked=is_reworked and bool(first.finished_at),
            redos=len(tries) - 1,
            valued=value_usd is not None,
            value_usd=value_usd or 0,
        )
        earned = "value_usd" if outcome == "resolved" else "unearned_value_usd"
        sums["margin"][group[:3]][earned] += value_usd or 0
        if is_reworked and first.finished_at:
            sums["rework"][(*group, *cause_of_rework(first))]["reworked"] += 1
        for task in tries:
            own = (outcome, is_silent, is_reworked, value_usd)
            own = own if task is first else verdict([task], now)
            names = ("outcome", "resolved_by_silence", "reworked", "value_usd")
            sums["tasks"][(task.key,)] = Counter(dict(zip(names, own, strict=True)))
            calls, has_failed = calls_of(task)
            calls += [
                {
                    "step": record.get("step"),
                    "kind": "human",
                    "cost": record["human_minutes"] * minute_usd(record["at"]),
                    "at": record["at"],
                }
                for record in task.records
                if record.get("human_minutes")
            ]
            for call in calls:
                is_rework = task is not first or (is_reworked and call["kind"] == "human")
                cause = is_rework and cause_of_rework(first, task is first and call["step"])
                _add_call(sums, group, task, call, has_failed, cause, now.astimezone(zone))
                unit["pending_cost_usd"] += call["cost"] * (outcome == "pending")
    _derive(sums)
    return sums


def _add_call(sums, group, task, call, has_failed, rework_cause, now):
    cost, tier, script = call["cost"], call.get("tier"), call.get("script")
    is_rejected = call.get("answer") == "rejected"
    lost = {"rejected_cost_usd": cost * is_rejected, "failed_cost_usd": cost * has_failed}
    sums["tasks"][(task.key,)]["cost_usd"] += cost
    sums["cost_per_resolved_task"][group].update(
        cost_usd=cost,
        rework_cost_usd=cost * bool(rework_cause),
        model_steps=call.get("is_first", 0),
        escalated_steps=is_rejected and call["is_first"],
        **lost,
    )
    sums["spend"][(*group, call["step"], tier, MODELS.get(tier), call["kind"])].update(
        calls=call["kind"] != "human",
        cost_usd=cost,
        wasted_cost_usd=cost * (is_rejected or has_failed),
        input_tokens=script["tokens"][0] if script else 0,
        output_tokens=script["tokens"][1] if script else 0,
        cached_input_tokens=script["cached"] if script else 0,
        **lost,
    )
    period = now.date().replace(day=1)
    is_late = call.get("at", now).astimezone(now.tzinfo).date() < period
    sums["chargeback"][(period, task.tenant, task.feature, call["kind"])].update(
        cost_usd=cost, late_cost_usd=cost * is_late
    )
    sums["budgets"][(task.tenant,)].update(
        actual_usd=cost * (call["kind"] != "human"), whole_cost_usd=cost * (not is_late)
    )
    if rework_cause:
        sums["rework"][(*group, *rework_cause)]["rework_cost_usd"] += cost
    elif tier:
        row = sums["rework"][(*group, call["step"], tier)]
        row.update({call["answer"]: 1}, cost_usd=cost)
        row["baseline"] += token_cost("frontier", script) * call["is_final"]


def _derive(sums):
    for key, row in sums["cost_per_resolved_task"].items():
        sums["margin"][key[:3]].update({n: row[n] for n in ("tasks", "cost_usd")})
        sums["margin"][key[:3]]["valued_tasks"] += row["valued"]
        row["value_usd"] = row["value_usd"] if row.pop("valued") else None
        row["cost_per_resolved_usd"] = ratio(row["cost_usd"], row["resolved"])
        row["loaded_cost_per_resolved_usd"] = row["cost_per_resolved_usd"]
        row["rework_rate"] = ratio(row["reworked"], row["finished"])
        row["escalation_rate"] = ratio(row["escalated_steps"], row["model_steps"])
    for row in sums["budgets"].values():
        row.update(cap_usd=100, budget_usd=100, remaining_usd=100 - row["actual_usd"])
        row["used_share"] = ratio(row["actual_usd"], 100)
    for row in sums["margin"].values():
        margin_usd = row["value_usd"] - row["cost_usd"]
        row["margin_rate"] = ratio(margin_usd, row["value_usd"])
        row["margin_usd"] = margin_usd if row["valued_tasks"] else None
        row["value_usd"] = row["value_usd"] if row["valued_tasks"] else None
    for key, row in sums["rework"].items():
        spent_usd, baseline_usd = row["cost_usd"] + row["rework_cost_usd"], row.pop("baseline", 0)
        if tier := key[-1]:
            baseline_usd = spent_usd if tier == "frontier" else baseline_usd
            sums["savings"][key].update(
                cost_usd=row["cost_usd"],
                rework_cost_usd=row["rework_cost_usd"],
                estimated_baseline_usd=baseline_usd,
                estimated_savings_usd=baseline_usd - spent_usd,
            )
