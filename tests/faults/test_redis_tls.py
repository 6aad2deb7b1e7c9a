"""Which Redis the broker's two clients, redis-py and kombu, will talk to."""

import socket
import subprocess
from uuid import uuid4

import pytest

from tests.support.cluster import eventually
from tierline.base.errors import ConfigError, Unavailable
from tierline.db.broker import BROKER_ERRORS, WAKE, Broker
from tierline.local import programs


@pytest.fixture(scope="module")
def tls(shared_servers, tmp_path_factory):
    """The port of a Redis whose certificate is for 127.0.0.1 alone, and its CA's file."""
    folder = tmp_path_factory.mktemp("tls")
    new = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for command in (
        f"{new} -subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        f"{new} -subj /CN=redis -keyout redis.key -out redis.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = (
        f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no --logfile log "
        "--tls-cert-file redis.pem --tls-key-file redis.key"
    )
    command, log = [programs.find(programs.REDIS), *options.split()], folder / "log"
    log.touch()
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            eventually(lambda: "Ready to accept" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield port, folder / "ca.pem"
        finally:
            server.kill()


# Each URL has its own database, since kombu pools connections whatever their TLS options.
@pytest.mark.parametrize(
    "url",
    [
        "rediss://127.0.0.1:{port}/0",
        "REDISS://127.0.0.1:{port}/1",
        "rediss://127.0.0.1:{port}/2?ssl_cert_reqs=CERT_REQUIRED",
        "rediss://localhost:{port}/3?ssl_ca_certs={ca}",
    ],
)
def test_an_unknown_issuer_or_another_hosts_certificate_is_refused(tls, url):
    broker = Broker(url.format(port=tls[0], ca=tls[1]))
    for link in (broker.app.connection_for_read(), broker.app.connection_for_write()):
        with link, pytest.raises(BROKER_ERRORS, match="CERTIFICATE_VERIFY_FAILED"):
            link.ensure_connection(max_retries=0)
    with pytest.raises(Unavailable, match=r"CERTIFICATE_VERIFY_FAILED.*\?ssl_ca_certs="):
        broker.ping()


@pytest.mark.parametrize("options", ["4?ssl_ca_certs={ca}", "5?ssl_cert_reqs=none"])
def test_the_url_can_name_a_private_ca_or_waive_the_check(tls, options):
    broker = Broker(f"rediss://127.0.0.1:{tls[0]}/{options.format(ca=tls[1])}")
    with broker.app.connection_for_read() as link:
        link.connect()
    broker.send(WAKE, queue := uuid4().hex, passes="1")
    assert broker.take_waiting(queue, 2) == [{"passes": "1"}]


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        ("redis://127.0.0.1:{port}?ssl_ca_certs={ca}", "begin it with rediss://"),
        ("rediss://127.0.0.1:{port}?ssl_ca_certs={ca}.missing", "give its full path"),
        ("rediss://127.0.0.1:{port}?ssl_cert_reqs=yes", "leave it out"),
    ],
)
def test_a_mistaken_option_is_named(tls, url, fix):
    with pytest.raises(ConfigError, match=fix):
        Broker(url.format(port=tls[0], ca=tls[1]))


def test_a_users_own_celery_variables_divert_nothing(tls, shared_servers, monkeypatch):
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
        monkeypatch.setenv(f"CELERY_{name}", f"rediss://127.0.0.1:{tls[0]}/0")
    broker = Broker(shared_servers.broker_url)
    broker.send(WAKE, queue := uuid4().hex)
    assert broker.take_waiting(queue, 2) == [{}]
    assert broker.app.connection_for_read().port != tls[0]
    assert broker.app.backend.as_uri() == "disabled://"
