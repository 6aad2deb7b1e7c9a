"""Books the traces in files, and says what they came to."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tierline.base.errors import InvalidRequest
from tierline.config.model import Config
from tierline.db.database import Database
from tierline.ingest.booking import Bookings
from tierline.ingest.files import read_file
from tierline.ingest.totals import totals_of
from tierline.ledger.bookkeeping import fold_changes


def import_traces(
    database: Database, config: Config, files: Sequence[Path], defaults: Mapping[str, str]
) -> dict[str, Any]:
    """A bad file is named in `problems`, and stops no other."""
    bookings = Bookings(database, config)
    counts = {"spans": 0, "new_spans": 0, "rejected_spans": 0}
    trace_ids: set[str] = set()
    problems = []
    for path in files:
        try:
            delivery = read_file(path)
        except InvalidRequest as error:
            problems.append(str(error))
            continue
        counts["spans"] += len(delivery.spans)
        counts["new_spans"] += bookings.book(delivery.spans, defaults, reject=delivery.reject)
        counts["rejected_spans"] += delivery.rejected
        trace_ids.update(span.trace_id for span in delivery.spans)
        if delivery.rejected:
            problems.append(f"{path}: {delivery.problem} ({delivery.rejected:,} rejected in all)")
    fold_changes(database)
    return counts | totals_of(database, trace_ids) | {"problems": problems}
