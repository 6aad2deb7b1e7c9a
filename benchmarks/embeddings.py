"""Embeds texts as a learned tier's worker does, and keeps the vectors in the cache folder."""

import hashlib
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tierline_workers.convert.files import models_dir, resolve_model
from tierline_workers.llama.embedder import Embedder

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed(texts: Sequence[str], model: str = DEFAULT_MODEL) -> NDArray[np.float32]:
    """One row for each text, rounded to float16 as on the way from a worker."""
    path = resolve_model(model, base_dir=Path.cwd())
    store = models_dir().with_name("embeddings") / f"{path.stem}.sqlite"
    store.parent.mkdir(parents=True, exist_ok=True)
    keys = [hashlib.sha256(text.encode(errors="replace")).digest() for text in texts]
    with closing(sqlite3.connect(store, timeout=60)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
        known: dict[bytes, bytes] = {}
        for key in set(keys):
            known.update(database.execute("SELECT key, vector FROM vectors WHERE key = ?", [key]))
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in known}
        for start in range(0, len(missing), 256):
            chunk = list(missing)[start : start + 256]
            vectors = _embedder(path).embed([missing[key] for key in chunk]).astype("<f2")
            rows = {key: vector.tobytes() for key, vector in zip(chunk, vectors, strict=True)}
            with database:
                database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows.items())
            known |= rows
    return np.array([np.frombuffer(known[key], "<f2") for key in keys], dtype=np.float32)


@cache
def _embedder(path: Path) -> Embedder:
    return Embedder(path)
