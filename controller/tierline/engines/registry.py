"""The registry of engines, and tierline.yaml as it is read with them."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args

from pydantic import Field, PlainValidator, create_model

from tierline.base.validation import Strict
from tierline.config.model import Config
from tierline.config.tier import Tier
from tierline_policies.routing.policy import Identifier

# One line for each engine: its tier model, whose `engine` key is a Literal of its name.
_TIER_MODELS = (
    "tierline.engines.llama:LlamaTier",
    "tierline.engines.openai.tier:OpenAITier",
    "tierline.engines.llama:LearnedTier",
)

ENGINES: dict[str, type[Tier]] = {
    get_args(model.model_fields["engine"].annotation)[0]: model
    for model in map(resolve_name, _TIER_MODELS)
}


def read_tier(written: Any) -> Tier:
    """Chooses the model by `engine`. Pydantic's own union would put that name in error paths."""
    engine = str(written.get("engine")) if isinstance(written, dict) else ""
    if engine not in ENGINES or not written.keys() <= ENGINES[engine].model_fields.keys():
        _refuse(written)
    return ENGINES[engine].model_validate(written)


def _refuse(written: Any) -> None:
    """Names a misspelt key, else a wrong or missing `engine`, else another engine's key."""
    owners = {key: name for name in reversed(ENGINES) for key in ENGINES[name].model_fields}
    keys: dict[str, Any] = dict.fromkeys(owners, (Any, None)) | {"engine": Literal[*ENGINES]}
    create_model("Tier", __base__=Strict, **keys).model_validate(written)
    key = next(key for key in written if key not in ENGINES[written["engine"]].model_fields)
    raise ValueError(f"`{key}` is for the {owners[key]} engine only; remove it")


if TYPE_CHECKING:
    AnyTier = Tier
else:
    AnyTier = Union[*ENGINES.values()]


class ConfigFile(Config):
    tiers: Mapping[
        Identifier, Annotated[AnyTier, PlainValidator(read_tier, json_schema_input_type=AnyTier)]
    ] = Field(default={}, min_length=1)
