"""The `traces` key of tierline.yaml."""

from tierline.base.validation import Name, Strict
from tierline.config.tier import HttpAddress, VariableName
from tierline_policies.routing.policy import Identifier


class Exporter(Strict):
    url: HttpAddress
    """An OTLP/HTTP endpoint for traces, with its path, as in http://localhost:4318/v1/traces."""
    headers_env: VariableName | None = None
    """The variable that holds its headers, written as OTEL_EXPORTER_OTLP_HEADERS is."""
    region: Name | None = None


class Traces(Strict):
    prompts: bool = False
    """Keeps prompts, answers and any other text on spans."""
    keep_attributes: list[Name] = []
    """Attributes whose text is kept all the same. `*` matches any part of a name."""
    export: dict[Identifier, Exporter] = {}
