"""Reads what a demo printed, and what it left behind."""

import re
from decimal import Decimal

import psutil
import psycopg
from psycopg.rows import dict_row

from tierline.local.servers import PrivateServers


def printed(output, label):
    """A row of the comparison: all-frontier's cell, then tiered's."""
    return list(re.search(rf"^ *{label} +(\S+) +(\S+) *$", output, re.MULTILINE).groups())


def dollars(cell):
    return None if cell == "-" else Decimal(cell.removeprefix("$"))


def paid_flags(server):
    address = f"--base-url={server.base_url}"
    return ["--paid-model=scripted", "--price", "2", "8", address, "--api-key-env=DEMO_KEY"]


def sql(folder, query):
    with (
        PrivateServers(folder / ".tierline", redis=False) as servers,
        psycopg.connect(servers.database_url, row_factory=dict_row) as connection,
    ):
        return connection.execute(query).fetchall()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
