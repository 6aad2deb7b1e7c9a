"""What a storm left behind: the others' own records, and Tierline's, as plain data."""

import json
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from tests.faults.rig import LARGEST_CONNECTION

_TOOL_FEE_USD = Decimal("0.0001")
_TABLES = {
    "tasks": "SELECT id::text, key, state, error, output, held_usd FROM tierline.tasks",
    "events": """
        SELECT key, type, details ->> 'reason' AS reason, extract(epoch FROM at)::float AS at_s
        FROM tierline.events e JOIN tierline.tasks t ON t.id = task_id
        WHERE type IN ('started', 'requeued', 'completed', 'failed', 'cancelled') ORDER BY e.id""",
    "steps": """
        SELECT key, name AS step, extract(epoch FROM s.finished_at)::float AS at_s
        FROM tierline.steps s JOIN tierline.tasks t ON t.id = task_id
        WHERE s.finished_at IS NOT NULL""",
    "attempts": """
        SELECT id::text, span_id, state, error_code, hold_usd,
               extract(epoch FROM started_at)::float AS began_s,
               extract(epoch FROM finished_at)::float AS ended_s
        FROM tierline.attempts""",
    "charges": """
        SELECT span_id, kind, basis, cost_usd, tier FROM finance.charges
        WHERE span_id IS NOT NULL ORDER BY charge_id""",
    "accounts": "SELECT id, held_usd FROM tierline.budget_accounts",
}


@dataclass
class Evidence:
    accepted: dict
    """The submitter's list, by key."""
    lost_messages: list
    """The keys of broker submissions that never became tasks."""
    calls: list
    """The model server's bill and the tool's log: each call, and what it cost."""
    runs: list
    """The workflows' own notes, of each start and of each step's result."""
    results: list
    generations: list
    """The model workers' own notes."""
    losses: list
    """Each worker that was killed or frozen, and when."""
    freezes: list
    outages_s: list
    """Of Postgres."""
    exits: list
    steady_pids: dict
    never_restarted: list
    """Names in `memory_mib`."""
    lease_s: float
    faults: list
    """Those that landed."""
    planned_faults: list
    cap_usd: Decimal
    memory_mib: dict
    load_s: tuple
    examinations: list
    doctor: dict
    # The rest is what Tierline says.
    tasks: list
    events: list
    steps: list
    attempts: list
    charges: list
    accounts: list


def grouped(rows, *names):
    groups = defaultdict(list)
    for row in rows:
        groups[row[names[0]] if len(names) == 1 else tuple(row[n] for n in names)].append(row)
    return groups


def gather(storm):
    lines = (storm.cluster.folder / "notes.jsonl").read_text().splitlines()
    notes = grouped(map(json.loads, lines), "what")
    steady = {n: p.pid for n, p in storm.rig.processes.items() if n.startswith("steady")}
    return Evidence(
        accepted=storm.load.accepted,
        lost_messages=storm.lost_messages,
        calls=storm.provider.calls + [run | {"usd": _TOOL_FEE_USD} for run in notes["tool"]],
        runs=notes["run"],
        results=notes["result"],
        generations=notes["generation"],
        losses=storm.losses + notes["loss"],
        freezes=storm.rig.freezes,
        outages_s=storm.outages_s,
        exits=storm.rig.exits,
        steady_pids=steady,
        never_restarted=[*steady, *([] if storm.size.rounds else ["Redis", LARGEST_CONNECTION])],
        lease_s=storm.size.lease_s,
        faults=[name for name, has_landed in storm.faults if has_landed()],
        planned_faults=[name for name, _ in storm.plan],
        cap_usd=storm.cap_usd,
        memory_mib=dict(storm.rig.memory_mib),
        load_s=(storm.started_s, storm.load_ended_s),
        examinations=storm.examinations,
        doctor={"status": storm.doctor.returncode, "output": storm.doctor.stdout},
        **{name: storm.sql(query) for name, query in _TABLES.items()},
    )
