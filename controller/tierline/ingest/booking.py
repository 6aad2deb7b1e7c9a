"""Stores spans, and brings their tasks' books to what all the spans so far call for."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from psycopg import DataError
from psycopg.errors import (
    DeadlockDetected,
    ProgramLimitExceeded,
    ReadOnlySqlTransaction,
    UniqueViolation,
)

from tierline.base.errors import Unavailable
from tierline.config.model import Config
from tierline.db.connections import cause_of
from tierline.db.database import Database, dump_record
from tierline.db.queries import Row, Session
from tierline.ingest.confinement import crosses_tenants
from tierline.ingest.delivery import Delivery, Span
from tierline.ingest.outline import Identity, Outline, Tree, outlines_of
from tierline.ingest.prices import Prices
from tierline.ingest.rows import task_rows
from tierline.traces.attributes import sorter_for

# Each takes up to three entries of Postgres's lock table.
_TRACES_PER_TRANSACTION = 200
_TRIES = 4
# A task took the key or wrote the span meanwhile, or locked in another order; or this is a standby
# that has not been promoted yet.
_PASSING = (UniqueViolation, DeadlockDetected, ReadOnlySqlTransaction)
# A charge stands for as long as these do.
_TASK_COLUMNS = ("tenant", "feature", "workflow")
_CALL_COLUMNS = (
    *("step", "tier", "provider", "model", "region", "machine", "kind", "basis", "cost_usd"),
    *("input_tokens", "cached_input_tokens", "cache_write_tokens", "output_tokens"),
    *("reasoning_tokens", "busy_ms"),
)
# The arguments of `book_ingested`, in order.
_PARTS = ("tasks", "calls", "stale_charges", "traces", "spans", "moved_spans", "merged")
_CROSSES_TENANTS = (
    "it names another tenant than its key's, or its trace has another's spans; "
    "send each tenant's spans with its own key, in traces of their own"
)


class _Unstorable(Exception):
    pass


class Bookings:
    def __init__(self, database: Database, config: Config) -> None:
        self._database = database
        self._prices = Prices(config)
        self._sorter = sorter_for(config.traces)

    def book(
        self, delivery: Delivery, defaults: Mapping[str, str] = {}, *, tenant: str | None = None
    ) -> int:
        """Returns how many spans were new, once all are committed. Raises Unavailable.

        It is safe to repeat, also after a failure part of the way through.
        `tenant` is that of the sender's key. A span that is left out, to keep tenants apart or
        because its trace cannot be stored, is rejected in `delivery`.
        """
        by_trace = defaultdict(list)
        for span in delivery.spans:
            by_trace[span.trace_id].append(span)
        traces = list(by_trace.values())
        batches = deque(
            traces[first : first + _TRACES_PER_TRANSACTION]
            for first in range(0, len(traces), _TRACES_PER_TRANSACTION)
        )
        new_spans = 0
        while batches:
            batch = batches.popleft()
            together = [span for trace in batch for span in trace]
            try:
                new, refused = self._book(together, outlines_of(together, defaults, tenant))
            except _Unstorable as error:
                if middle := len(batch) // 2:
                    batches.extendleft([batch[middle:], batch[:middle]])
                else:
                    for span in together:
                        delivery.reject(span.name, str(error))
                continue
            new_spans += new
            for span in (span for trace_id in refused for span in by_trace[trace_id]):
                delivery.reject(span.name, _CROSSES_TENANTS)
        return new_spans

    def _book(self, spans: list[Span], arrived: dict[str, Outline]) -> tuple[int, list[str]]:
        rows = {(span.trace_id, span.span_id): self._span_row(span) for span in reversed(spans)}
        with self._database.session() as session:
            for _ in range(_TRIES):
                try:
                    with session.transaction():
                        return _Booking(session, self._prices).run(arrived, rows)
                # An exporter would go on sending what is refused as an outage.
                except (DataError, ProgramLimitExceeded) as error:
                    raise _Unstorable(
                        f"Postgres cannot store its trace ({cause_of(error)}); shorten its names"
                    ) from None
                except _PASSING as error:
                    why = cause_of(error)
        raise Unavailable(
            f"cannot write to Postgres at {self._database.address} ({why}); try again"
        )

    def _span_row(self, span: Span) -> list[Any]:
        """A list, which is quicker to send than an object. Its task is added later."""
        attributes, content = self._sorter.sort(span.attributes)
        if isinstance(service := span.resource.get("service.name"), str):
            attributes.setdefault("service.name", service)
        return [*span[:8], attributes, content]


class _Booking:
    """One transaction. It locks the traces, and then the tasks that they were and will be in."""

    def __init__(self, session: Session, prices: Prices) -> None:
        self._session = session
        self._prices = prices
        self._rows: dict[str, list[Any]] = defaultdict(list)

    def run(
        self, arrived: dict[str, Outline], spans: dict[tuple[str, str], list[Any]]
    ) -> tuple[int, list[str]]:
        """Returns how many spans were new, and the traces that were refused."""
        known = {row["trace_id"]: row for row in self._call("lock_traces", list(arrived))}
        own_spans = {trace_id: row["own_spans"] or {} for trace_id, row in known.items()}
        trees, outlines, earlier, refused = {}, {}, {}, []
        for trace_id, more in arrived.items():
            stored = known[trace_id]["outline"]
            earlier[trace_id] = Outline.from_json(stored) if stored else Outline()
            if crosses_tenants(self._session, earlier[trace_id], more, own_spans[trace_id]):
                refused.append(trace_id)
                del known[trace_id]
                continue
            outlines[trace_id] = earlier[trace_id].with_more(more)
            trees[trace_id] = Tree(trace_id, outlines[trace_id], own_spans[trace_id])
        was_in = {trace_id: row["task_id"] for trace_id, row in known.items() if row["task_id"]}
        is_in = self._book_tasks(trees, was_in)

        new_spans, owners = 0, set()
        for trace_id, tree in trees.items():
            task_id, old = is_in.get(trace_id), earlier[trace_id].nodes
            new = [span_id for span_id in arrived[trace_id].nodes if span_id not in old]
            new_spans += len(new)
            # Tierline's own export may come back to it.
            for span_id in (i for i in new if i not in own_spans[trace_id]):
                owner = tree.joined.get(span_id, task_id)
                self._rows["spans"].append([*spans[trace_id, span_id], owner])
                owners.add(owner)
            has_moved = task_id != was_in.get(trace_id)
            if has_moved or tree.joined:
                self._rows["moved_spans"] += (
                    {"trace_id": trace_id, "span_id": i, "task_id": tree.joined.get(i, task_id)}
                    for i in old
                )
            if has_moved or outlines[trace_id].nodes != old:
                outline = outlines[trace_id].to_json()
                self._rows["traces"].append(
                    {"trace_id": trace_id, "task_id": task_id, "outline": outline}
                )
        owners.update(row["task_id"] for row in self._rows["moved_spans"])
        self._call("book_ingested", *(self._rows[part] for part in _PARTS), list(owners))
        return new_spans, refused

    def _book_tasks(self, trees: dict[str, Tree], was_in: dict[str, str]) -> dict[str, str]:
        """Returns the task of each trace that has one."""
        groups: dict[Identity, list[Tree]] = defaultdict(list)
        for tree in trees.values():
            if tree.is_task:
                groups[tree.identity].append(tree)
        wanted = [{"tenant": tenant, "key": key} for tenant, key in groups]
        found = self._call("lock_ingested_tasks", wanted, list(set(was_in.values())))
        free_keys = {(row["tenant"], row["wanted_key"]): row["key"] for row in found}
        named: dict[str, Identity] = {r["id"]: (r["tenant"], r["key"]) for r in found if r["id"]}
        id_of = {identity: task_id for task_id, identity in named.items()}
        existing = list(named)

        members: dict[str, list[Tree]] = {task_id: [] for task_id in named}
        for row in self._call("other_traces", existing, list(trees)) if existing else ():
            outline = Outline.from_json(row["outline"])
            tree = Tree(row["trace_id"], outline, row["own_spans"] or {})
            if tree.nodes:
                members[row["task_id"]].append(tree)
        is_in: dict[str, str] = {}
        placed = [((t, free_keys.get((t, k), k)), group) for (t, k), group in groups.items()]
        # Tasks that keep their name go first, which shows the ones that are left empty.
        for identity, group in sorted(placed, key=lambda pair: pair[0] not in id_of):
            left = (was_in[tree.trace_id] for tree in group if tree.trace_id in was_in)
            # A key that comes late renames the task, so its id and its charges stand.
            task_id = id_of.get(identity) or next((t for t in left if not members[t]), None)
            task_id = task_id or f"{time.time_ns() // 10**6:012x}{os.urandom(10).hex()}"
            named[task_id], id_of[identity] = identity, task_id
            members.setdefault(task_id, []).extend(group)
            is_in |= {tree.trace_id: task_id for tree in group}

        for task_id, group in members.items():
            if group:
                task, calls = task_rows(task_id, *named[task_id], group, self._prices)
                self._rows["tasks"].append(task)
                self._rows["calls"] += calls
            else:
                heirs = (is_in[t] for t, was in was_in.items() if was == task_id and t in is_in)
                self._rows["merged"].append({"id": task_id, "heir": next(heirs, None)})
        if existing:
            self._compare_charges(existing)
        return is_in

    def _compare_charges(self, task_ids: list[str]) -> None:
        tasks = {task["id"]: task for task in self._rows["tasks"]}
        standing = {row["attempt_id"].hex: row for row in self._call("standing_charges", task_ids)}
        for call in self._rows["calls"]:
            if (
                (old := standing.get(call["id"]))
                and (
                    _keeps_its_price(old, call)
                    or all(old[name] == call.get(name) for name in _CALL_COLUMNS)
                )
                and all(old[name] == tasks[call["task_id"]][name] for name in _TASK_COLUMNS)
            ):
                call["is_booked"] = True
                del standing[call["id"]]
        self._rows["stale_charges"] = [row["id"] for row in standing.values()]

    def _call(self, function: str, *arguments: Any) -> list[Row]:
        named = {f"a{place}": dump_record(value).decode() for place, value in enumerate(arguments)}
        listed = ", ".join(f":{name}" for name in named)
        return self._session.rows(f"SELECT * FROM tierline.{function}({listed})", **named)


def _keeps_its_price(charge: Mapping[str, Any], call: Mapping[str, Any]) -> bool:
    """A later config prices what had no price or lacked a rate, and restates nothing else."""
    is_priced = charge["cost_usd"] is not None and charge["price"] and "price" in call
    if not is_priced or (charge["basis"], call["basis"]) == ("estimated", "computed"):
        return False
    return bool(charge["price"].get("said") == call["price"]["said"])
