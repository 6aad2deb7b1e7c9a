"""Backs up and restores a project's private Postgres, with the tools of its own version."""

import os
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tierline.base.errors import ConfigError, Conflict, InvalidRequest, Unavailable
from tierline.base.state_dir import is_running, open_private, project_lock
from tierline.config import environment
from tierline.db.database import Database
from tierline.db.migrate import migrate
from tierline.db.revisions import current_revision
from tierline.local import datadir, programs
from tierline.local.logs import Say
from tierline.local.postgres import data_major, remembered_url
from tierline.local.servers import PrivateServers, is_private_url
from tierline.retention.carry_over import carry_over

_STAGING = "restoring"


def back_up(state_dir: Path, path: Path, say: Say) -> None:
    """Whether `tierline up` runs or not. A file is replaced only once the new one is whole."""
    if not (url := _private_url(state_dir)):
        raise ConfigError("this project has no database yet; `tierline up` makes one")
    if is_running(state_dir):
        return _dump(state_dir, url, path)
    with project_lock(state_dir), PrivateServers(state_dir, redis=False, say=say) as servers:
        return _dump(state_dir, servers.database_url, path)


def restore(state_dir: Path, path: Path, say: Say, *, replace: bool) -> int:
    """Returns the number of tasks. What was there goes only once the backup has loaded."""
    _private_url(state_dir)
    with project_lock(state_dir), PrivateServers(state_dir, redis=False, say=say) as servers:
        url = servers.database_url
        if not replace and (count := _count_tasks(url)):
            raise Conflict(
                f"this project already has {count:,} tasks; "
                "back them up, then give --replace to discard them"
            )
        server, _, name = url.rpartition("/")
        with closing(Database(f"{server}/postgres")) as postgres:
            postgres.rows(f"DROP DATABASE IF EXISTS {_STAGING} (FORCE)")
            postgres.rows(f"CREATE DATABASE {_STAGING}")
            try:
                _load(state_dir, f"{server}/{_STAGING}", path)
                _keep_erasures(url, f"{server}/{_STAGING}", say)
                postgres.rows("DROP DATABASE IF EXISTS replaced (FORCE)")
                # One transaction, so that a crash leaves one database or the other in place.
                postgres.rows(
                    f"DO $$ BEGIN ALTER DATABASE {name} RENAME TO replaced; "
                    f"ALTER DATABASE {_STAGING} RENAME TO {name}; END $$"
                )
                postgres.rows("DROP DATABASE replaced (FORCE)")
            finally:
                postgres.rows(f"DROP DATABASE IF EXISTS {_STAGING} (FORCE)")
        return _count_tasks(url)


def _private_url(state_dir: Path) -> str | None:
    """Raises ConfigError if the project uses another Postgres."""
    url = remembered_url(datadir.find_data_dir(state_dir))
    name = environment.DATABASE_URL
    in_use = os.environ.get(name) or (url and environment.saved_settings(state_dir).get(name))
    if in_use and not (url and is_private_url(state_dir, programs.POSTGRES, in_use)):
        raise ConfigError(
            f"this is for the private Postgres of `tierline up`, and {name} names another; "
            "use pg_dump and pg_restore on that one, as docs/operators/data.md shows"
        )
    return url


def _dump(state_dir: Path, url: str, path: Path) -> None:
    staging = Path(f"{path}.{os.getpid()}.new")
    try:
        with open(staging, "wb", opener=open_private) as file:
            if problem := _run(state_dir, url, "pg_dump", "--format=custom", f"--file={staging}"):
                raise ConfigError(f"cannot back up ({problem}); check the disk's free space")
            os.fsync(file.fileno())
        staging.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; choose another path") from None
    finally:
        with suppress(OSError):
            staging.unlink()


def _load(state_dir: Path, url: str, path: Path) -> None:
    options = ("--no-owner", "--no-privileges", "--single-transaction", str(path.absolute()))
    if problem := _run(state_dir, url, "pg_restore", *options):
        raise InvalidRequest(
            f"cannot restore {path} ({problem}); nothing was changed. Give a whole file from "
            "`tierline backup` or `pg_dump --format=custom`, of this Postgres version or an older"
        )
    with closing(Database(url)) as database:
        if current_revision(database) is None:
            raise InvalidRequest(f"{path} holds no Tierline database; nothing was changed")
        migrate(database)
        # A dump has no statistics for the planner.
        database.rows("ANALYZE")


def _keep_erasures(present_url: str, restored_url: str, say: Say) -> None:
    with closing(Database(present_url)) as present, closing(Database(restored_url)) as restored:
        try:
            tasks, keys = carry_over(present, restored)
        except (psycopg.Error, Unavailable):
            # Damage to the present database may be the very reason for the restore.
            say("Cannot read what was erased or revoked since the backup; do that again.")
            return
    if tasks or keys:
        say(f"Tasks erased again: {tasks:,}. Keys revoked again: {keys:,}.")


def _count_tasks(url: str) -> int:
    with closing(Database(url)) as database:
        has_table = database.value("SELECT to_regclass('tierline.tasks')")
        return int(database.value("SELECT count(*) FROM tierline.tasks")) if has_table else 0


def _run(state_dir: Path, url: str, tool: str, *arguments: str) -> str | None:
    """What went wrong, if anything."""
    server = programs.find(programs.POSTGRES, data_major(datadir.find_data_dir(state_dir)))
    if server is None or not (program := server.with_name(tool)).exists():
        raise ConfigError(f"{tool} is not beside this project's Postgres; install its client tools")
    password = urlsplit(url).password or ""
    # The password stays off the command line, and the user's own PG* settings are left out.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    done = subprocess.run(
        [program, f"--dbname={url.replace(f':{password}@', '@')}", *arguments],
        env=env | {"PGPASSWORD": password},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode == 0:
        return None
    return done.stderr.strip().partition("\n")[0] or f"{tool} ended with status {done.returncode}"
