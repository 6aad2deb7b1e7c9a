"""Serves the API."""

import errno
import socket

import uvicorn
from fastapi import FastAPI

from tierline.base.errors import ConfigError
from tierline.base.gc_tuning import collect_by_the_clock


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Naming the protocol makes asyncio turn off Nagle's delay on each connection.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(1024)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} is in use; stop what listens on it, or choose another with --port"
            ) from None
        raise ConfigError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --port or --host"
        ) from None
    return listener


def serve(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        log_level="warning",
        # Its own handlers would pass by the one that hides secrets.
        log_config=None,
        # Event streams never end by themselves; their readers reconnect.
        timeout_graceful_shutdown=2,
        # Longer than clients keep an idle connection, so that none is closed under a request.
        timeout_keep_alive=75,
    )
    collect_by_the_clock()
    uvicorn.Server(config).run(sockets=[listener])
