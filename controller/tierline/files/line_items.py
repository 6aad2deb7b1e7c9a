"""Finds the model's name in a bill's line item. What is not recognised is left as it is."""

import re

NO_MODEL = "(no model)"

# OpenAI: "priority | gpt-audio text, cached input".
_SERVICE_TIER = r"priority|fast|flex|batch(?: api)?|scale|standard|default"
_OPENAI = re.compile(
    rf"(?:(?:{_SERVICE_TIER}) ?\| ?)*(?P<model>[^,|]+?)"
    r"(?:(?: text| audio| image)?, ?[^|]*(?:input|output|cach|token|reasoning)[^|]*)?",
    re.IGNORECASE,
)
# Azure: "5.6 sol LongCo Cd Wr Std Gl 1M Tokens". The model ends where the kind of token begins,
# less the service tier, context length or deployment that may stand before it.
_TOKEN_KIND = r"inpt?|input|outpt?|output|out|opt|cached?|c+hd|cd|tokens"
_QUALIFIER = (
    r"batch|pp|priority|flex|std|(?:short|long)(?:co|[ -]context)"
    r"|gl|glbl|global|dz|dzn|dzone|data[ -]?zone|regnl|rgnl|regional|1[km]"
)
_AZURE = re.compile(
    rf"(?:[ -](?:{_QUALIFIER})){{0,6}}[ -](?:{_TOKEN_KIND})(?:[ -].*)?$", re.IGNORECASE
)


def model_in(line_item: str) -> str:
    name = " ".join(line_item.split())
    if found := _OPENAI.fullmatch(name):
        name = _AZURE.sub("", found["model"])
    return name.strip(" -") or NO_MODEL
