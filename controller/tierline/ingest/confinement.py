"""Keeps the spans that came with a tenant's key, and other tenants' tasks, apart.

Spans come in any order, and a late one can move a whole trace. So whoever sends it, a delivery is
judged by where every span of its trace would then be.
"""

from tierline.db.queries import Session
from tierline.ingest.outline import SENDER, Outline, Tree


def crosses_tenants(
    session: Session, earlier: Outline, more: Outline, own_spans: dict[str, str]
) -> bool:
    resources = (*earlier.resources.values(), *more.resources.values())
    if not any(SENDER in labels for labels in resources):
        return False
    query = "SELECT id::text, tenant FROM tierline.tasks WHERE id = ANY (:ids::uuid[])"
    rows = session.rows(query, ids=list(set(own_spans.values()))) if own_spans else []
    tenant_of = {row["id"]: row["tenant"] for row in rows}

    def owners(outline: Outline) -> dict[str, str]:
        tree = Tree("", outline, own_spans)
        joined = {span_id: tenant_of[task_id] for span_id, task_id in tree.joined.items()}
        return dict.fromkeys(outline.nodes, tree.identity[0]) | joined

    merged = earlier.with_more(more)
    was = owners(earlier)
    senders = {labels.get(SENDER) for labels in more.resources.values()} - {None}
    for span_id, owner in owners(merged).items():
        if span_id in more.nodes or was[span_id] != owner:
            node = merged.nodes[span_id]
            resource = merged.resources[node.clock]
            claims = {resource.get(SENDER), (resource | (node.labels or {})).get("tenant")}
            if senders:
                claims |= {*senders, was.get(span_id)}
            if claims - {None, owner}:
                return True
    return False
