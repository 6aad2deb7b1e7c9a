"""What the books need of a trace's spans. It has no prompts, and outlives the spans themselves,
so that a span which comes after they have expired still finds its relatives."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import to_json

from tierline.ingest.conventions import Work, as_name, labels_in, work_of
from tierline.ingest.delivery import Span
from tierline.tasks.submissions import DEFAULT_TENANT

Identity = tuple[str, str]
"""A task's tenant and key."""
SENDER = "sender"
"""Among a resource's labels: the tenant of the key that sent it, if that had one."""
_PLUMBING = frozenset(
    {
        "http.method",
        "http.request.method",
        "rpc.system",
        "messaging.system",
        "db.system",
        "db.system.name",
    }
)


class Node(NamedTuple):
    id: str
    parent_id: str | None
    start_us: int
    end_us: int
    clock: str
    """Stands for its resource. Times compare only between nodes that have the same."""
    is_server: bool
    is_plumbing: bool
    """It is about HTTP, RPC, a queue or a database."""
    labels: dict[str, str] | None
    work: Work | None


@dataclass
class Outline:
    nodes: dict[str, Node] = field(default_factory=dict)
    resources: dict[str, dict[str, str]] = field(default_factory=dict)
    """Labels by clock, with `default_` before those that an import supplied."""

    @classmethod
    def from_json(cls, stored: str) -> "Outline":
        nodes, resources = json.loads(stored)
        read = (Node._make([*node[:-1], node[-1] and Work(*node[-1])]) for node in nodes)
        return cls({node.id: node for node in read}, resources)

    def to_json(self) -> str:
        return to_json([list(self.nodes.values()), self.resources]).decode()

    def with_more(self, more: "Outline") -> "Outline":
        """A span that comes twice stays as it first came, unless it was not read in full."""
        nodes = more.nodes | self.nodes
        for span_id in more.nodes.keys() & self.nodes.keys():
            if (work := nodes[span_id].work) is None or work.details is None:
                nodes[span_id] = nodes[span_id]._replace(work=more.nodes[span_id].work)
        return Outline(nodes, more.resources | self.resources)


def outlines_of(
    spans: Iterable[Span], defaults: Mapping[str, str], sender: str | None = None
) -> dict[str, Outline]:
    outlines: dict[str, Outline] = defaultdict(Outline)
    resource, clock, labels = None, "", {}
    for span in spans:
        if span.resource is not resource:
            resource = span.resource
            identity = ascii(sorted(resource.items())) + (ascii(sender) if sender else "")
            clock = hashlib.sha256(identity.encode()).hexdigest()[:10]
            labels = labels_in(resource) | {f"default_{k}": v for k, v in defaults.items()}
            if sender:
                labels |= {SENDER: sender, "default_tenant": sender}
            if service := as_name(resource.get("service.name")):
                labels["service"] = service
        outline = outlines[span.trace_id]
        outline.resources[clock] = labels
        if span.span_id not in outline.nodes:
            outline.nodes[span.span_id] = Node(
                span.span_id,
                span.parent_id,
                span.start_us,
                span.end_us,
                clock,
                span.kind == "SERVER",
                not _PLUMBING.isdisjoint(span.attributes),
                labels_in(span.attributes) or None,
                work_of(span),
            )
    return outlines


class Tree:
    """A trace's spans, in an order that does not depend on how they came."""

    def __init__(self, trace_id: str, outline: Outline, own_spans: Mapping[str, str]) -> None:
        """`own_spans` has the task of each span that Tierline made itself in this trace."""
        self.trace_id = trace_id
        self.children: dict[str, list[Node]] = defaultdict(list)
        self.roots: list[Node] = []
        self.nodes: list[Node] = []
        """Parents before their children, and without those in `joined`."""
        self.joined: dict[str, str] = {}
        """The task of each span that is, or descends from, one of Tierline's own."""
        self._arrange(outline.nodes, own_spans)
        self.labels: dict[str, str] = {}
        for node in reversed(self.nodes):
            self.labels.update(outline.resources[node.clock])
        for node in reversed(self.nodes):
            self.labels.update(node.labels or ())
        # A service also exports its health checks and its other requests.
        is_other_work = own_spans or (
            any(node.is_plumbing for node in self.nodes)
            and not any(node.work for node in self.nodes)
        )
        self.is_task = bool(self.nodes) and (
            not is_other_work
            or "key" in self.labels
            or any(node.work and node.work.role != "tool" for node in self.nodes)
        )

    @property
    def identity(self) -> Identity:
        tenant = self.labels.get("tenant") or self.labels.get("default_tenant") or DEFAULT_TENANT
        return tenant, self.labels.get("key") or self.trace_id

    def _arrange(self, nodes: dict[str, Node], own_spans: Mapping[str, str]) -> None:
        parents = {
            i: node.parent_id if node.parent_id in nodes else None for i, node in nodes.items()
        }
        _break_cycles(parents)
        tops: list[Node] = []
        for span_id, node in sorted(nodes.items()):
            (self.children[parent] if (parent := parents[span_id]) else tops).append(node)
        # The real root speaks first, and then the longest span whose parent has not come.
        tops.sort(key=lambda node: (node.parent_id is not None, node.start_us - node.end_us))
        walk = list(tops)
        for node in walk:
            walk += self.children.get(node.id, ())
            parent = node.parent_id or ""
            task_id = own_spans.get(node.id) or own_spans.get(parent) or self.joined.get(parent)
            if task_id:
                self.joined[node.id] = task_id
            else:
                self.nodes.append(node)
        self.roots = [node for node in tops if node.id not in self.joined]
        if self.joined:
            for children in self.children.values():
                children[:] = [node for node in children if node.id not in self.joined]


def _break_cycles(parents: dict[str, str | None]) -> None:
    first_walk: dict[str, str] = {}
    for start in parents:
        path = []
        at: str | None = start
        while at and at not in first_walk:
            first_walk[at] = start
            path.append(at)
            at = parents[at]
        if at and first_walk[at] == start and path:
            parents[min(path[path.index(at) :])] = None
