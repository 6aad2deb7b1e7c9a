"""Keeps the spans that came with a tenant's key, and other tenants' tasks, apart.

Spans come in any order, and a late one can move a whole trace. So whoever sends it, a delivery is
judged by where every span of its trace would then be.
"""

from collections.abc import Mapping

from tierline.ingest.outline import SENDER, Outline, Tree
from tierline.ingest.rows import tenant_and_key


def is_confined(*outlines: Outline) -> bool:
    return any(SENDER in labels for outline in outlines for labels in outline.resources.values())


def crosses_tenants(
    earlier: Outline, more: Outline, own_spans: Mapping[str, str], tenant_of: Mapping[str, str]
) -> bool:
    """`tenant_of` has the tenant of each task in `own_spans`."""
    merged = earlier.with_more(more)
    was, will_be = (_owners(outline, own_spans, tenant_of) for outline in (earlier, merged))
    senders = {labels.get(SENDER) for labels in more.resources.values()} - {None}
    for span_id, owner in will_be.items():
        if span_id in more.nodes or was[span_id] != owner:
            node = merged.nodes[span_id]
            resource = merged.resources[node.clock]
            claims = {resource.get(SENDER), (resource | (node.labels or {})).get("tenant")}
            if senders:
                claims |= {*senders, was.get(span_id)}
            if claims - {None, owner}:
                return True
    return False


def _owners(
    outline: Outline, own_spans: Mapping[str, str], tenant_of: Mapping[str, str]
) -> dict[str, str]:
    tree = Tree("", outline, own_spans)
    joined = {span_id: tenant_of[task_id] for span_id, task_id in tree.joined.items()}
    return dict.fromkeys(outline.nodes, tenant_and_key(tree)[0]) | joined
