"""Reads what `tierline bench --json` wrote."""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from tierline.base.errors import InvalidRequest
from tierline.base.validation import Name, describe
from tierline.tables.source import read_content

_Speed = Annotated[float, Field(ge=0.001, le=1e12, strict=True)]


class BenchRun(BaseModel):
    threads: int
    prefill_tokens_per_s: _Speed
    decode_tokens_per_s: _Speed | None


class Benched(BaseModel):
    tier: Name | None = None
    engine: str
    model: Name
    knee_threads: int
    runs: list[BenchRun] = Field(min_length=1)

    def run_at(self, threads: int | None) -> BenchRun:
        """The nearest to that many threads, or to the fewest that were found enough."""
        return min(self.runs, key=lambda run: abs(run.threads - (threads or self.knee_threads)))


class _File(BaseModel):
    models: list[Benched] = Field(min_length=1)


def read_bench(path: Path) -> list[Benched]:
    """Raises InvalidRequest."""
    content = read_content(path)
    try:
        return _File.model_validate_json(
            content.decode(json.detect_encoding(content), "replace")
        ).models
    except ValidationError as error:
        raise InvalidRequest(
            f"{path} is not a bench result ({describe(error)}); "
            "write it with `tierline bench --json > FILE`"
        ) from None
