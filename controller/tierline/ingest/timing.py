"""A task's length and critical path. Times are compared only within one resource's clock."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tierline.ingest.calls import Call
from tierline.ingest.outline import Tree

# Some SDKs round times, so that a call seems to start before the one ahead of it has ended.
_OVERLAP_US = 1000


@dataclass(slots=True)
class _Stretch:
    """A span with all that is under it."""

    clock: str
    start_us: int
    end_us: int
    work_us: int
    path: list["_Stretch"]
    call: Call | None = None


def time_task(trees: Iterable[Tree], calls: list[Call]) -> tuple[int, int, int]:
    """Its start, its end and its wait, in microseconds.

    Also gives each call its own time, and marks those on the critical path.
    """
    call_at = {(call.trace_id, call.node.id): call for call in calls}
    traces = [_trace(tree, call_at) for tree in trees]
    total_us = waiting_us = 0
    path = []
    # Traces on different clocks are taken to follow each other, with no wait between.
    for group in _by_clock(traces):
        busy_us, since_us = 0, min(trace.start_us for trace in group)
        until_us = since_us
        for trace in sorted(group, key=lambda trace: trace.start_us):
            busy_us += max(trace.end_us - max(trace.start_us, until_us), 0)
            until_us = max(until_us, trace.end_us)
        chain = _heaviest_chain(group)
        waiting_us += until_us - since_us - busy_us
        total_us += max(busy_us, _work_us(chain))
        path += chain
    for stretch in path:
        path += stretch.path
        if stretch.call:
            stretch.call.is_critical = True
    start_us = min(trace.start_us for trace in traces)
    return start_us, start_us + total_us + waiting_us, waiting_us


def _trace(tree: Tree, call_at: dict[tuple[str, str], Call]) -> _Stretch:
    stretches: dict[str, _Stretch] = {}
    server_us: dict[str, int] = {}
    for node in reversed(tree.nodes):
        call = call_at.get((tree.trace_id, node.id)) if node.work else None
        stretch = stretches[node.id] = _Stretch(node.clock, node.start_us, node.end_us, 0, [], call)
        if children := tree.children.get(node.id):
            _enclose(stretch, [stretches[child.id] for child in children])
            if served := [server_us[child.id] for child in children if child.id in server_us]:
                server_us[node.id] = max(served)
        length_us = node.end_us - node.start_us
        if call:
            call.own_us = max(length_us - stretch.work_us, 0)
            call.server_us = server_us.pop(node.id, None)
            stretch.work_us += call.own_us
        elif node.is_server:
            server_us[node.id] = length_us
        # What a tool or an agent asked of a server says nothing of a model's.
        if node.work and node.work.role in ("tool", "agent"):
            server_us.pop(node.id, None)
    first = tree.roots[0]
    whole = _Stretch(first.clock, first.start_us, first.end_us, 0, [])
    _enclose(whole, [stretches[root.id] for root in tree.roots])
    return whole


def _enclose(outer: _Stretch, inner: list[_Stretch]) -> None:
    for stretch in inner:
        if stretch.clock == outer.clock:
            outer.start_us = min(outer.start_us, stretch.start_us)
            outer.end_us = max(outer.end_us, stretch.end_us)
    if not (working := [stretch for stretch in inner if stretch.work_us or stretch.call]):
        return
    chains = [_heaviest_chain(group) for group in _by_clock(working)]
    # Work on different clocks is taken to be in sequence as far as there was time for that.
    for chain in sorted(chains, key=_work_us, reverse=True):
        if not outer.path or outer.work_us + _work_us(chain) <= outer.end_us - outer.start_us:
            outer.path += chain
            outer.work_us += _work_us(chain)


def _heaviest_chain(stretches: list[_Stretch]) -> list[_Stretch]:
    """Of the chains in which none overlaps the next, the one with the most work."""
    if len(stretches) == 1:
        return stretches
    ordered = sorted(stretches, key=lambda stretch: (stretch.end_us, stretch.start_us))
    ends_us = [stretch.end_us for stretch in ordered]
    best_us, earlier = [0], []
    for place, stretch in enumerate(ordered):
        slack_us = min(_OVERLAP_US, (stretch.end_us - stretch.start_us) // 10)
        earlier.append(bisect_right(ends_us, stretch.start_us + slack_us, hi=place))
        best_us.append(max(best_us[-1], best_us[earlier[-1]] + stretch.work_us))
    chain, count = [], len(ordered)
    while count:
        if best_us[earlier[count - 1]] + ordered[count - 1].work_us >= best_us[count - 1]:
            chain.append(ordered[count - 1])
            count = earlier[count - 1]
        else:
            count -= 1
    return chain


def _by_clock(stretches: Iterable[_Stretch]) -> Iterable[list[_Stretch]]:
    groups = defaultdict(list)
    for stretch in stretches:
        groups[stretch.clock].append(stretch)
    return groups.values()


def _work_us(chain: list[_Stretch]) -> int:
    return sum(stretch.work_us for stretch in chain)
