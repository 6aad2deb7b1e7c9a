"""Downloads from a Hugging Face hub, with its failures put in one line each."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import logging as hub_logging
from huggingface_hub.utils.tqdm import disable_progress_bars

from tierline.base.errors import ConfigError, one_line

_FIRST_PART = re.compile(r"(.+)-00001-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class HubFile:
    """A GGUF file in a hub repository."""

    repo_id: str
    filename: str

    def cached(self, cache_dir: Path) -> Path | None:
        found = [
            huggingface_hub.try_to_load_from_cache(self.repo_id, part, cache_dir)
            for part in self._parts()
        ]
        paths = [Path(path) for path in found if isinstance(path, str)]
        return paths[0] if len(paths) == len(found) else None

    def download(self, cache_dir: Path) -> Path:
        paths = []
        for part in self._parts():
            with _hub_call(self.repo_id, part):
                paths.append(
                    huggingface_hub.hf_hub_download(self.repo_id, part, cache_dir=cache_dir)
                )
        return Path(paths[0])

    def _parts(self) -> list[str]:
        """llama.cpp opens the first part of a split model, and looks for the rest beside it."""
        if not (split := _FIRST_PART.fullmatch(self.filename)):
            return [self.filename]
        stem, count = split.groups()
        return [self.filename] + [
            f"{stem}-{number:05}-of-{count}.gguf" for number in range(2, int(count) + 1)
        ]


@dataclass(frozen=True)
class HubRepo:
    """A hub repository with safetensors weights."""

    repo_id: str

    def download(self) -> Path:
        """Only its config.json. Returns the folder, which `fetch` fills from the same commit."""
        with _hub_call(self.repo_id, "config.json"):
            return Path(huggingface_hub.hf_hub_download(self.repo_id, "config.json")).parent

    def fetch(self, folder: Path, patterns: Sequence[str]) -> None:
        with _hub_call(self.repo_id, ", ".join(patterns)):
            huggingface_hub.snapshot_download(
                self.repo_id, revision=folder.name, allow_patterns=list(patterns)
            )


@contextmanager
def _hub_call(repo_id: str, filename: str) -> Iterator[None]:
    # Bars and retry notices would tear the caller's own progress display.
    disable_progress_bars()
    hub_logging.set_verbosity(logging.ERROR)
    try:
        yield
    except (httpx2.HTTPError, OSError, errors.HFValidationError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # the disk's fault, not the hub's
        raise ConfigError(_explain(error, repo_id, filename)) from error


def _explain(error: BaseException, repo_id: str, filename: str) -> str:
    # The client reports a refusal or an outage as a cache miss, with the real error as its cause.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HFValidationError):
        return f"{repo_id!r} is not a valid hub name; check its spelling"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo_id} is gated; accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub has no model {repo_id}; check the name, or set HF_TOKEN if it is private"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{repo_id} has no file {filename}; name one of its files as {repo_id}/FILE.gguf"
    if isinstance(error, errors.HfHubHTTPError):
        return (
            f"the hub refused {repo_id} with HTTP {error.response.status_code}; "
            "check the name and HF_TOKEN, try again later, or set model to a local .gguf file"
        )
    return (
        f"cannot reach the hub to download {repo_id} ({one_line(error)}); check the network, "
        "HF_ENDPOINT and HF_HUB_OFFLINE, or set model to a local .gguf file"
    )
