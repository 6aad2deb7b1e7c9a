"""A local tier's `params`."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tierline.base.errors import ConfigError


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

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
        problem = error.errors()[0]
        key = problem["loc"][0]
        if key not in SamplingParams.model_fields:
            known = ", ".join(SamplingParams.model_fields)
            raise ConfigError(f"unknown key {key!r} in params; use one of {known}") from None
        raise ConfigError(
            f"params.{key} is {problem['input']!r}; {problem['msg'].lower()}"
        ) from None
