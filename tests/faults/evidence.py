"""What a storm left behind: the others' own records, and Tierline's, as plain data."""

import json
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from tests.faults.faults import OPENING, ROUND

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
        SELECT id::text, state, error_code, extract(epoch FROM finished_at)::float AS ended_s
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
    calls: list
    """The model server's bill and the tool's log: each call, and what it cost."""
    runs: list
    """The workflows' own notes, of each start and of each step's result."""
    results: list
    generations: list
    """The model workers' own notes."""
    losses: list
    """Each worker that was killed or frozen, and when."""
    thaws_s: list
    outages_s: list
    """Of Postgres."""
    exits: list
    steady_pids: dict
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
    return Evidence(
        accepted=storm.load.accepted,
        calls=storm.provider.calls + [run | {"usd": _TOOL_FEE_USD} for run in notes["tool"]],
        runs=notes["run"],
        results=notes["result"],
        generations=notes["generation"],
        losses=storm.losses + notes["loss"],
        thaws_s=storm.rig.thaws_s,
        outages_s=storm.outages_s,
        exits=storm.rig.exits,
        steady_pids={n: p.pid for n, p in storm.rig.processes.items() if n.startswith("steady")},
        faults=[name for name, has_landed in storm.faults if has_landed()],
        planned_faults=[*OPENING, *ROUND],
        cap_usd=storm.cap_usd,
        memory_mib=dict(storm.rig.memory_mib),
        load_s=(storm.started_s, storm.load_ended_s),
        examinations=storm.examinations,
        doctor={"status": storm.doctor.returncode, "output": storm.doctor.stdout},
        **{name: storm.sql(query) for name, query in _TABLES.items()},
    )
