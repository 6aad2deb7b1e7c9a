"""The unprivileged account that runs the servers when Tierline runs as root."""

import os
import pwd
import shutil
import stat
import subprocess
import time
from pathlib import Path

from tierline.base.errors import ConfigError
from tierline.local.logs import Say

ACCOUNT_NAME = "tierline-servers"
_ADMIN_PATH = "/usr/sbin:/sbin:/usr/bin:/bin"
Account = pwd.struct_passwd


def is_root() -> bool:
    return os.geteuid() == 0


def server_account(say: Say) -> Account | None:
    """The account, created on first use; None for a normal user, who runs the servers."""
    if not is_root():
        return None
    complaint = ""
    for _ in range(5):  # Another program may be holding the password file's lock.
        if account := _look_up():
            return account
        result = subprocess.run(_creation_argv(), capture_output=True, text=True, check=False)
        if result.returncode == 0 and (account := _look_up()):
            say(f"Created the system account {ACCOUNT_NAME}, since Postgres refuses to run as root")
            return account
        complaint = " ".join(result.stderr.split())
        time.sleep(0.2)
    raise ConfigError(
        f"Postgres refuses root, and the account {ACCOUNT_NAME} could not be created "
        f"({complaint}); create it, or run Tierline as a normal user"
    )


def is_open_to_others(path: Path) -> bool:
    """Whether any account can reach the path, going by the parts of it that exist."""
    steps = {path, *path.parents, path.resolve(), *path.resolve().parents}
    return all(step.stat().st_mode & stat.S_IXOTH for step in steps if step.exists())


def make_open_dir(path: Path) -> None:
    """Create a folder that any account can enter, whatever the umask. Existing ones are kept."""
    if not path.is_dir():
        make_open_dir(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)


def hand_over(path: Path, account: Account | None) -> None:
    if account:
        os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)


def _look_up() -> Account | None:
    try:
        return pwd.getpwnam(ACCOUNT_NAME)
    except KeyError:
        return None


def _creation_argv() -> list[str]:
    shell = shutil.which("nologin", path=_ADMIN_PATH) or "/bin/false"
    if useradd := shutil.which("useradd", path=_ADMIN_PATH):
        options = ["--system", "--user-group", "--no-create-home", "--home-dir", "/nonexistent"]
        return [useradd, *options, "--shell", shell, ACCOUNT_NAME]
    if adduser := shutil.which("adduser", path=_ADMIN_PATH):  # BusyBox.
        return [adduser, "-S", "-D", "-H", "-s", shell, ACCOUNT_NAME]
    raise ConfigError(
        "Postgres refuses root, and there is no `useradd` to create an account for it; "
        "run Tierline as a normal user, without sudo"
    )
