"""Finds the calls that were really made, among spans that repeat each other's usage."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from tierline.ingest.conventions import Work
from tierline.ingest.outline import Node, Tree

_NEARLY_US = 100_000
_NEARLY_USD = Decimal("1e-9")
# Bounds the search among many calls that look alike.
_MOST_RIVALS = 64


@dataclass(eq=False, slots=True)
class Call:
    trace_id: str
    node: Node
    """The span that times it: the innermost on the caller's side."""
    work: Work
    scopes: set[str]
    is_covered: bool = False
    """It has no usage, and a parent's is charged in its place."""
    own_us: int = 0
    """Its length, less that of the calls inside it."""
    server_us: int | None = None
    is_critical: bool = False

    @property
    def is_charged(self) -> bool:
        if self.work.role == "tool":
            return _has_usage(self.work)
        return self.is_answered or bool(self.work.detail("is_cut") and not self.is_covered)

    @property
    def is_answered(self) -> bool:
        work = self.work
        return work.role != "tool" and not self.is_covered and (_has_usage(work) or not work.error)

    def absorb(self, node: Node, other: Work, scopes: set[str]) -> None:
        """Takes in another record of this call."""
        first, second = self.work, other
        if self.node.is_server and not node.is_server:
            self.node, first, second = node, second, first
        self.work = first.filled_from(second)
        self.scopes |= scopes


def find_calls(trees: Iterable[Tree]) -> list[Call]:
    calls = [call for tree in trees for call in _without_repeating_parents(tree)]
    calls.sort(key=lambda call: (call.node.start_us, call.trace_id, call.node.id))
    return _without_twins(calls)


def _without_repeating_parents(tree: Tree) -> list[Call]:
    calls = []
    # For each span, the model calls under it: with no tool in between, and behind one.
    under: dict[str, tuple[list[Call], list[Call]]] = {}
    for node in reversed(tree.nodes):
        near: list[Call] = []
        far: list[Call] = []
        for child in tree.children.get(node.id, ()):
            if found := under.pop(child.id, None):
                near, far = _joined(near, found[0]), _joined(far, found[1])
        if work := node.work:
            call = Call(tree.trace_id, node, work, {work.scope})
            if work.role == "tool":
                calls.append(call)
                near, far = [], _joined(far, near)
                if _has_usage(work):
                    call.work = _less_what_is_inside(work, far[-_MOST_RIVALS * 64 :])
                    far += [call] if call.work.reported_usd else []
            elif not ((near or far) and _repeats(node, work, near, far)):
                if covered := [c.work for c in near[-_MOST_RIVALS:] if c.is_covered]:
                    call.absorb(node, min(covered, key=str)._replace(response_id=None), set())
                calls.append(call)
                near.append(call)
        if near or far:
            under[node.id] = near, far
    return calls


def _less_what_is_inside(tool: Work, inside: list[Call]) -> Work:
    """A tool's cost is a fee of its own, unless it adds up the calls that the tool made."""
    if not (paid := [call.work for call in inside if _has_usage(call.work)]):
        return tool
    inside_usd = sum(Decimal(work.reported_usd or 0) for work in paid)
    if tool.tokens or abs(Decimal(tool.reported_usd or 0) - inside_usd) < _NEARLY_USD:
        return tool._replace(tokens=None, reported_usd=None)
    return tool._replace(details={"doubts": ["its cost may include that of the calls inside it"]})


def _joined(one: list[Call], other: list[Call]) -> list[Call]:
    """Reuses the longer list, so that a deep trace is not copied at every level."""
    if len(one) < len(other):
        one, other = other, one
    one += other
    return one


def _repeats(node: Node, work: Work, near: list[Call], far: list[Call]) -> bool:
    """Whether a span only tells again of calls under it, which then gain what it knows."""
    is_agent = work.role == "agent"
    near, far = near[-_MOST_RIVALS * 64 :], far[-_MOST_RIVALS * 64 :]
    alike = [call for call in near if is_agent or call.work.role in (work.role, "agent")]
    made = [call for call in alike if call.is_answered] or (alike if work.error else [])
    same = [call for call in made if work.tokens and _size(call.work) == _size(work)]
    if len(same) == 1 and not (is_agent and far):
        same[0].absorb(node, work, {work.scope})
        return True
    # An agent counts what it chats, so an embedding under it does not account for its usage.
    paid = [call for call in (*near, *far) if _has_usage(call.work)]
    chats = [call for call in paid if call.work.role in ("chat", "agent")]
    if is_agent and paid and (chats or _size(work) == _total(paid)):
        return True
    if is_agent and paid:
        made = [call for call in made if call not in paid]
    if not made:
        return False
    if work.tokens and _size(work) in (_total(made), _total(near), _total([*near, *far])):
        return True
    if len(made) == 1 and _may_be_one(made[0].work, work):
        made[0].absorb(node, work, {work.scope})
        return True
    if _has_usage(work) and not any(_has_usage(call.work) for call in made):
        for call in made:
            call.is_covered = True
        return False
    return all(_may_be_one(call.work, work) for call in made)


def _without_twins(calls: list[Call]) -> list[Call]:
    """Two instrumentations may each record a call, and neither be the other's parent."""
    kept = []
    seen: dict[object, list[Call]] = defaultdict(list)
    for call in calls:
        work = call.work
        if work.role != "tool":
            look = (call.node.clock, _size(work))
            # Streamed, a call may have its usage in only one of its records.
            other_look = (call.node.clock, (0, 0)) if work.tokens else (call.node.clock,)
            keys = (work.response_id, look, other_look)
            rivals = [rival for key in keys for rival in seen[key][-_MOST_RIVALS:]]
            if twin := next((rival for rival in rivals if _are_twins(rival, call)), None):
                twin.absorb(call.node, work, call.scopes)
                continue
            seen[look].append(call)
            seen[call.node.clock,].append(call)
            if work.response_id:
                seen[work.response_id].append(call)
        kept.append(call)
    return kept


def _are_twins(one: Call, other: Call) -> bool:
    a, b = one.work, other.work
    are_apart = one.scopes.isdisjoint(other.scopes)
    x, y = one.node, other.node
    overlap = max(x.start_us, y.start_us) <= min(x.end_us, y.end_us)
    if a.response_id and a.response_id == b.response_id:
        # Some servers give every answer one id, or number them from a small range.
        agree = _size(a) == _size(b) or not (a.tokens and b.tokens)
        return are_apart or (agree and (overlap or x.clock != y.clock))
    # A framework may give an answer an id of its own kind, such as run-7 for chatcmpl-1.
    if a.response_id and b.response_id and _kind_of(a.response_id) == _kind_of(b.response_id):
        return False
    if not (are_apart and overlap and x.clock == y.clock and bool(a.error) == bool(b.error)):
        return False
    nearly_us = max(_NEARLY_US, (x.end_us - x.start_us) // 10)
    are_near = max(abs(x.start_us - y.start_us), abs(x.end_us - y.end_us)) <= nearly_us
    is_inside = (x.start_us - y.start_us) * (x.end_us - y.end_us) <= 0
    if not (a.tokens and b.tokens):
        return are_near and a.role == b.role and _have_one_model(a, b)
    return _size(a) == _size(b) and (are_near or is_inside) and _have_one_model(a, b)


def _kind_of(response_id: str) -> str:
    prefix = re.match("[a-z]+[-_]", response_id)
    return prefix[0] if prefix else ""


def _may_be_one(a: Work, b: Work) -> bool:
    if a.response_id and b.response_id:
        return a.response_id == b.response_id
    return not (a.tokens and b.tokens) or _have_one_model(a, b)


def _have_one_model(a: Work, b: Work) -> bool:
    """One may name the provider too, or the snapshot."""
    ours, theirs = (
        [name.lower().rpartition("/")[2] for name in (w.model, w.response_model) if name]
        for w in (a, b)
    )
    return not (ours and theirs) or any(
        x == y or x.startswith(f"{y}-20") or y.startswith(f"{x}-20") for x in ours for y in theirs
    )


def _has_usage(work: Work) -> bool:
    return bool(work.tokens or work.reported_usd)


def _size(work: Work) -> tuple[int, int]:
    return (work.tokens[0], work.tokens[1]) if work.tokens else (0, 0)


def _total(calls: list[Call]) -> tuple[int, int]:
    sizes = [_size(call.work) for call in calls]
    return sum(size[0] for size in sizes), sum(size[1] for size in sizes)
