"""A local tier's `params`."""

from typing import Any

from pydantic import Field, ValidationError

from tierline.base.errors import ConfigError
from tierline.base.validation import Strict, describe


class SamplingParams(Strict, allow_inf_nan=False):
    temperature: float = Field(default=0, ge=0)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=0, ge=0, lt=2**31)
    min_p: float = Field(default=0, ge=0, le=1)
    repeat_penalty: float = Field(default=1, gt=0)
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int | None = None


def parse_params(params: dict[str, Any]) -> SamplingParams:
    try:
        return SamplingParams.model_validate(params)
    except ValidationError as error:
        raise ConfigError(f"params: {describe(error, SamplingParams)}") from None
