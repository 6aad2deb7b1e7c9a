"""Stands in for Docker: runs compose.yaml's commands and health checks as plain processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.cluster import KEY, TIERLINE, clean_environment, free_port
from tests.support.hosts import named, why_no_namespaces

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "compose"
COMPOSE = (FOLDER / "compose.yaml").read_text()
SERVICES = yaml.safe_load(COMPOSE)["services"]
DOCKERFILE = (FOLDER / "Dockerfile").read_text()
[USER] = re.findall(r"^USER (\d+)$", DOCKERFILE, re.MULTILINE)
WHY_NOT_APART = why_no_namespaces()
# It may read Python and the project wherever they lie, and write only what it owns.
_AS_THE_IMAGES_USER = [
    *("setpriv", "--reuid", USER, "--regid", USER, "--clear-groups"),
    *("--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"),
]


class StandIn:
    """Only addresses, paths and secrets differ from the file's.

    Given root, each container also has its own hostname and the image's user.
    """

    def __init__(self, servers, project, cleanup):
        self.project = project
        self.api_port, self.prometheus_port, self.vllm_port = free_port(), free_port(), free_port()
        self.processes = {}
        self._cleanup = cleanup
        self._volumes = project.parent
        self._cache = self._volumes / "cache"
        self._cache.mkdir()
        if not WHY_NOT_APART:
            os.chown(self._cache, int(USER), int(USER))
        self._replacements = {
            r"^postgresql://.*@postgres:5432/.*": servers.database_url,
            r"^redis://.*@redis:6379/.*": servers.broker_url,
            r"^\$\{TIERLINE_ADMIN_KEY.*": KEY,
            r"\b0\.0\.0\.0\b": "127.0.0.1",
            r"(^|:)8420\b": rf"\g<1>{self.api_port}",
            r":9090\b": f":{self.prometheus_port}",
            r":8000\b": f":{self.vllm_port}",
            r"^/opt/healthcheck\.py$": str(FOLDER / "healthcheck.py"),
            r"=/(etc/tierline|prometheus)": rf"={self._volumes}/\1",
        }

    def _localise(self, text):
        for pattern, replacement in self._replacements.items():
            text, count = re.subn(pattern, replacement, text)
            if count and "://" in replacement:
                break
        return text

    def environment(self, service):
        given = SERVICES[service].get("environment", {})
        # One with no value is passed on from the host, and only to the services that name it.
        variables = {name: self._localise(text or "from-the-host") for name, text in given.items()}
        inherited = clean_environment(HOME=str(self._cache), TIERLINE_CACHE=str(self._cache))
        inherited.pop("OPENAI_API_KEY", None)
        # No container pins its worker.
        return inherited | variables | {"no_proxy": "*", "TIERLINE_PIN_CORES": "off"}

    def _inside(self, container):
        return [] if WHY_NOT_APART else [*named(container), *_AS_THE_IMAGES_USER]

    def start(self, service, replica=1):
        program, *arguments = map(self._localise, SERVICES[service]["command"])
        assert program == "tierline"
        container = f"{service}-{replica}"
        return self._spawn(container, [*self._inside(container), *TIERLINE, *arguments], service)

    def start_prometheus(self, program):
        """It scrapes the one API under two names, as it would two replicas, and far more often."""
        service = SERVICES["prometheus"]
        mounted = self._volumes / "etc" / "tierline"
        mounted.mkdir(parents=True)
        [secret] = service["secrets"]
        assert yaml.safe_load(COMPOSE)["secrets"][secret] == {"environment": "TIERLINE_METRICS_KEY"}
        (mounted / secret).write_text(KEY)
        for source, target, *_ in (volume.split(":") for volume in service["volumes"]):
            if source.startswith("./"):
                text = (FOLDER / source).read_text().replace("/run/secrets", str(mounted))
                replicas = f'"127.0.0.1:{self.api_port}", "localhost:{self.api_port}"'
                text = re.sub(r"(scrape_\w+): \d+s", r"\1: 1s", text)
                (self._volumes / target[1:]).write_text(text.replace('"api:8420"', replicas))
        arguments = map(self._localise, service["command"])
        return self._spawn("prometheus-1", [program, *arguments], "prometheus")

    def _spawn(self, container, argv, service):
        process = subprocess.Popen(
            argv, cwd=self.project, env=self.environment(service), start_new_session=True
        )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        self.processes[container] = process
        return process

    def check_health(self, service, replica=1):
        kind, program, *arguments = map(self._localise, SERVICES[service]["healthcheck"]["test"])
        assert kind == "CMD"
        program = sys.executable if program.startswith("python") else program
        return subprocess.run(
            [*self._inside(f"{service}-{replica}"), program, *arguments],
            cwd=self.project,
            env=self.environment(service),
            capture_output=True,
            text=True,
        )

    def is_healthy(self, service, replica=1):
        return self.check_health(service, replica).returncode == 0
