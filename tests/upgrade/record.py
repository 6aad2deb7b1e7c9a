"""Writes the schema's version and declaration, and the newest dump. See scripts/record-schema."""

import gzip
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from tests.support.cluster import migrated_database, throwaway_servers
from tests.upgrade.declaration import DECLARED, VERSION, declaration_of
from tests.upgrade.dumps import RELEASES, figures_of, postgres_tool
from tests.upgrade.history import live_through
from tierline.db.revisions import known_revisions, own_version
from tierline.local import postgres

_MOST_BYTES = 300_000
_ROOT = Path(__file__).parents[2]
# An older psql or server would not know these.
_NOT_PORTABLE = re.compile(r"^(\\(un)?restrict |SET transaction_timeout|-- Dumped ).*\n", re.M)


def main():
    number, digest = own_version()
    if VERSION.read_text().split()[1] != digest:
        VERSION.write_text(f"{number + 1} {digest}\n")
        print(f"Wrote {VERSION.relative_to(_ROOT)}")
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(postgres._SETTINGS, fsync="off"),
        throwaway_servers(Path(scratch) / ".tierline") as servers,
    ):
        DECLARED.write_text(declaration_of(migrated_database(servers)))
        print(f"Wrote {DECLARED.relative_to(_ROOT)}")
        if "--dump" in sys.argv:
            folder = Path(scratch).resolve() / "project"
            folder.mkdir()
            _keep(live_through(servers, folder), folder)


def _keep(url, folder):
    figures = figures_of(url)
    assert not (empty := [name for name, rows in figures.items() if not rows]), empty
    dump = subprocess.check_output([postgres_tool("pg_dump"), "-O", "-x", url], text=True)
    dump = _NOT_PORTABLE.sub("", dump)
    places = {
        folder: "/project",
        sys.prefix: "/venv",
        sys.base_prefix + "/lib": "/lib",
        _ROOT: "/src",
    }
    for place, neutral in places.items():
        dump = dump.replace(f"{place}{os.sep}", f"{neutral}/")
    dump = re.sub(rf"\b[\w.-]{{1,40}}@{re.escape(socket.gethostname())}", "someone@somewhere", dump)
    dump = dump.replace(f"\n{socket.gethostname()}\t/project/", "\nsomewhere\t/project/")
    RELEASES.mkdir(exist_ok=True)
    for ending, text in {"sql": dump, "figures.json": json.dumps(figures, sort_keys=True)}.items():
        path = RELEASES / f"{known_revisions()[-1]}.{ending}.gz"
        packed = gzip.compress(text.encode(), mtime=0)
        assert len(packed) < _MOST_BYTES, f"{path.name} would have {len(packed)} bytes"
        path.write_bytes(packed)
        print(f"Wrote {path.relative_to(_ROOT)}, {len(packed):,} bytes")
    empty = re.findall(r"^COPY tierline\.(\w+) .*\n\\\.$", dump, re.M)
    print(f"Of {dump.count('FROM stdin;')} tables, these are empty: {', '.join(empty)}")


if __name__ == "__main__":
    main()
