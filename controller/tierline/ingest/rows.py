"""The rows that a task's traces call for, from all that is known of them."""

import hashlib
import re
import zlib
from datetime import UTC, datetime, timedelta

from tierline.db.queries import Row
from tierline.ingest.calls import Call, find_calls
from tierline.ingest.conventions import TOKEN_COLUMNS
from tierline.ingest.outline import Tree
from tierline.ingest.prices import Prices, charge_of, fee_of
from tierline.ingest.timing import time_task

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Left out of a charge's checksum, which so stays as schema 0002 stored it.
_NO_DETAILS = re.compile(r", details=(None|\{\})")


def moment(epoch_us: int) -> datetime:
    return _EPOCH + timedelta(0, 0, epoch_us)


def task_rows(
    task_id: str, tenant: str, key: str, trees: list[Tree], prices: Prices
) -> tuple[Row, list[Row]]:
    """The task and its calls. A call is a step, its attempt and, with a `basis`, its charge."""
    trees = sorted(trees, key=lambda tree: (tree.roots[0].start_us, tree.trace_id))
    labels = {name: label for tree in reversed(trees) for name, label in tree.labels.items()}
    workflow = labels.get("workflow") or labels.get("default_workflow") or labels.get("service")
    workflow = workflow or "unknown_service"
    feature = labels.get("feature") or labels.get("default_feature") or workflow
    calls = find_calls(trees)
    start_us, end_us, waiting_us = time_task(trees, calls)
    task = {
        "id": task_id,
        "key": key,
        "tenant": tenant,
        "feature": feature,
        "workflow": workflow,
        "submitted_at": moment(start_us),
        "finished_at": moment(end_us),
        "waited_ms": waiting_us / 1000,
        "trace_id": trees[0].trace_id,
        "span_id": trees[0].roots[0].id,
    }
    return task, [_call_row(task_id, call, prices) for call in calls]


def _call_row(task_id: str, call: Call, prices: Prices) -> Row:
    node, work = call.node, call.work
    digest = hashlib.sha256(f"{task_id}{call.trace_id}{node.id}".encode()).hexdigest()
    row: Row = {
        # Starting as its task's id does keeps a task's rows together in every index.
        "id": task_id[:12] + digest[:20],
        "task_id": task_id,
        "trace_id": call.trace_id,
        "span_id": node.id,
        "step": work.step,
        "is_critical": call.is_critical,
        "start_us": node.start_us,
        "end_us": node.end_us,
    }
    if work.error:
        row["error_code"] = work.error
    if call.is_charged and work.tokens:
        row.update(zip(TOKEN_COLUMNS, work.tokens, strict=False))
    if work.role == "tool":
        row["tool_us"] = call.own_us
        return row | fee_of(work) if call.is_charged else row
    seller = prices.seller(work)
    row.update(seller.columns)
    row["inference_us"] = inference_us = call.own_us
    if call.server_us is not None:
        row["inference_us"] = inference_us = min(call.server_us, call.own_us)
        row["network_us"] = call.own_us - inference_us
    if work.first_chunk_us is not None:
        row["first_token_us"] = min(work.first_chunk_us, call.own_us)
    if call.is_charged:
        row.update(charge_of(seller, work, node.end_us, inference_us / 1000))
        # Tells a change in what the spans say from a change in the config.
        said = _NO_DETAILS.sub("", ascii((work, node.end_us, inference_us)))
        row["price"] = (row.get("price") or {}) | {"said": f"{zlib.crc32(said.encode()):x}"}
    return row
