"""Turns a tier's `model` setting into a GGUF file on this machine."""

import errno
import glob
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from tierline.base.errors import ConfigError, one_line
from tierline.base.state_dir import cache_dir
from tierline_workers.convert import hub

Progress = Callable[[str], None]

# Part of a converted file's name: raise it when the converter's output changes.
_CONVERTER_VERSION = 1
_HUB_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FORMS = "a .gguf path, a folder of safetensors, owner/repo or owner/repo/file.gguf"


def models_dir() -> Path:
    return cache_dir() / "models"


def resolve_model(model: str, *, base_dir: Path, progress: Progress = lambda _: None) -> Path:
    """The model's GGUF file, downloaded and converted first if need be. Raises ConfigError."""
    with _disk_errors(model):
        source = _locate(model, base_dir)
        if path := _find_gguf(source):
            return _require_gguf(path)
        if isinstance(source, hub.HubFile):
            progress(f"Downloading {model}")
            return _require_gguf(source.download(models_dir()))
        return _require_gguf(_convert_once(source, progress))


def check_model(model: str, *, base_dir: Path) -> str:
    """What `resolve_model` would do, found without the network. Raises ConfigError."""
    with _disk_errors(model):
        source = _locate(model, base_dir)
        if path := _find_gguf(source):
            return f"{'found' if path == source else 'cached'} at {_require_gguf(path)}"
        if isinstance(source, hub.HubFile):
            return "will be downloaded on first start"
        if isinstance(source, Path):
            from tierline_workers.convert.to_gguf import open_checkpoint

            open_checkpoint(source, model).weight_files()
            return "will be converted on first start"
        return "will be downloaded and converted on first start"


def _locate(model: str, base_dir: Path) -> Path | hub.HubFile | hub.HubRepo:
    if not model.strip():
        raise ConfigError(f"model is empty; set it to {_FORMS}")
    path = (base_dir / os.path.expanduser(model)).absolute()  # noqa: PTH111 (Path's raises on ~typo)
    if path.exists():
        return path
    parts = model.split("/")
    repo_id, filename = "/".join(parts[:2]), "/".join(parts[2:])
    # A name that starts with a folder of the project is a mistyped path, not a hub owner.
    if _HUB_REPO.fullmatch(repo_id) and ".." not in parts and not (base_dir / parts[0]).is_dir():
        if filename.lower().endswith(".gguf"):
            return hub.HubFile(repo_id, filename)
        if not filename and not repo_id.lower().endswith(".gguf"):
            return hub.HubRepo(repo_id)
    raise ConfigError(f"model {model!r} not found: {path} does not exist; set model to {_FORMS}")


def _require_gguf(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ConfigError(
                f"{path} is not a GGUF file; delete it and fetch it again, or set model to {_FORMS}"
            )
    return path


def _converted_stem(source: Path | hub.HubRepo) -> str:
    if isinstance(source, hub.HubRepo):
        stem = source.repo_id.replace("/", "--")
    else:
        # Sizes and times are in the name, so that a retrained folder is converted again.
        folder = source.resolve()
        files = sorted(
            (file.name, file.stat().st_size, file.stat().st_mtime_ns)
            for file in folder.iterdir()
            if file.suffix in (".json", ".jinja", ".safetensors")
        )
        stem = f"{folder.name}-{hashlib.sha256(repr((folder, files)).encode()).hexdigest()[:12]}"
    return f"{stem}.v{_CONVERTER_VERSION}"


def _find_gguf(source: Path | hub.HubFile | hub.HubRepo) -> Path | None:
    if isinstance(source, hub.HubFile):
        return source.cached(models_dir())
    if isinstance(source, Path) and not source.is_dir():
        return source
    return next(models_dir().glob(f"{glob.escape(_converted_stem(source))}.*.gguf"), None)


def _convert_once(source: Path | hub.HubRepo, progress: Progress) -> Path:
    # Only on need: numpy sizes its threads on import, and a model worker has yet to claim cores.
    from tierline_workers.convert.to_gguf import convert, open_checkpoint

    stem = _converted_stem(source)
    models_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(models_dir() / f"{stem}.lock"):
        if target := _find_gguf(source):
            return target
        if isinstance(source, Path):
            checkpoint = open_checkpoint(source, str(source))
        else:
            progress(f"Downloading {source.repo_id}")
            checkpoint = open_checkpoint(source.download(), source.repo_id, source.fetch)
        progress(f"Converting {checkpoint.name} to GGUF ({checkpoint.precision})")
        target = models_dir() / f"{stem}.{checkpoint.precision}.gguf"
        # The name is fixed, so the next attempt clears what a killed one left.
        scratch = target.with_suffix(".partial")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            converted = convert(checkpoint, scratch)
            with converted.open("rb") as file:
                os.fsync(file.fileno())
            return converted.replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _disk_errors(model: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ConfigError(
                f"no disk space left for model {model!r} ({error.strerror}); free some, "
                "or point TIERLINE_CACHE and HF_HOME at a larger disk"
            ) from error
        raise ConfigError(
            f"cannot read or store model {model!r} ({one_line(error)}); "
            "check the path's permissions, or point TIERLINE_CACHE at a writable folder"
        ) from error
