"""The servers' ports and passwords, remembered so that their URLs outlive a restart."""

import json
import secrets
import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tierline.base.errors import ConfigError, Unavailable
from tierline.base.state_dir import write_private

HOST = "127.0.0.1"
# Below the ports that kernels give to outgoing connections, which could take a stopped server's.
_PORTS = range(20000, 32768)
_PORT_TRIES = 200


@dataclass(frozen=True)
class Endpoint:
    port: int
    password: str = field(repr=False)


def read_endpoint(data_dir: Path, server_name: str) -> Endpoint | None:
    path = _path(data_dir, server_name)
    try:
        return Endpoint(**json.loads(path.read_text()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise ConfigError(
            f"{path} is damaged; restore it, or delete {path.parent} to start afresh"
        ) from error


def settle_endpoint(data_dir: Path, server_name: str) -> Endpoint:
    """The remembered one, with a new port if the old one has been taken."""
    endpoint = read_endpoint(data_dir, server_name)
    if endpoint and is_free(endpoint.port):
        return endpoint
    endpoint = Endpoint(_free_port(), endpoint.password if endpoint else secrets.token_hex(24))
    write_private(_path(data_dir, server_name), json.dumps(asdict(endpoint)))
    return endpoint


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def _path(data_dir: Path, server_name: str) -> Path:
    return data_dir / f"{server_name.lower()}.json"


def _free_port() -> int:
    for _ in range(_PORT_TRIES):
        if is_free(port := secrets.choice(_PORTS)):
            return port
    raise Unavailable(f"found no port to listen on at {HOST}; check that loopback is up")
