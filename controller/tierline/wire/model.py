"""What the step loop asks of a tier, and what it gets back. It crosses the broker as JSON."""

from decimal import Decimal
from typing import Any, Protocol

from pydantic import BaseModel, Field, NonNegativeInt

Message = dict[str, Any]
"""A chat message in the OpenAI format."""
# Set through `params`, these would lift the output cap or change what is read and billed.
RESERVED_PARAMS = frozenset(
    {
        "model",
        "messages",
        "stream",
        "n",
        "max_tokens",
        "max_completion_tokens",
        "n_predict",
        "tools",
    }
)


class ToolSpec(BaseModel, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(BaseModel, frozen=True):
    id: str
    name: str
    arguments: str
    """As the model wrote them, so possibly not JSON."""


class ModelRequest(BaseModel, frozen=True):
    messages: list[Message]
    max_output_tokens: int
    output_schema: dict[str, Any] | None = None
    """A JSON Schema with an object at its root; None asks for plain text."""
    tools: list[ToolSpec] = []
    must_call_tool: bool = False
    params: dict[str, Any] = {}
    """Sampling settings from a team's own agent. A tier's `params` win over them."""
    wants_confidence: bool = False
    tenant: str | None = None
    """Keeps a local model's warm prompts apart. It is not sent to a remote tier."""

    def split_images(self) -> tuple[list[Message], list[dict[str, Any]]]:
        """The messages without their images, and those."""
        messages = []
        images: list[dict[str, Any]] = []
        for message in self.messages:
            if isinstance(parts := message.get("content"), list):
                images += filter(_is_image, parts)
                message = message | {"content": [part for part in parts if not _is_image(part)]}
            messages.append(message)
        return messages, images


def _is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


class Usage(BaseModel, frozen=True):
    input_tokens: NonNegativeInt
    """Includes the cached tokens."""
    output_tokens: NonNegativeInt
    """Includes the reasoning tokens."""
    cached_input_tokens: NonNegativeInt = 0
    cache_write_tokens: NonNegativeInt = 0
    reasoning_tokens: NonNegativeInt = 0
    parts: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Other tokens within those counts that may have a rate of their own, such as `audio_input`."""
    server_tools: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """How often the provider ran each of its own tools, such as `web_search`."""
    service_tier: str | None = None
    billed_region: str | None = None
    reported_usd: Decimal | None = None
    doubts: tuple[str, ...] = ()
    """Why these figures may not be what is billed."""


class Timing(BaseModel, frozen=True):
    """Parts of what the caller waited; they do not overlap."""

    queue_ms: float = 0
    network_ms: float = 0
    inference_ms: float = 0
    tool_ms: float = 0
    hops: int = 0
    network_estimated: bool = False
    first_token_ms: float | None = None
    bytes_sent: int | None = None


class ModelAnswer(BaseModel, frozen=True):
    text: str = ""
    tool_calls: list[ToolCall] = Field(default_factory=list)
    finish_reason: str = "stop"
    """`stop`, `tool_calls`, `length`, `content_filter` or `refusal`."""
    usage: Usage | None = None
    """None when the server gave none, which is not the same as zero."""
    timing: Timing = Timing()
    weights: str | None = None
    """Which file or snapshot served, where the engine can tell."""
    confidence: float | None = None
    """From the model's token probabilities, 0 to 1. None when not asked for or not given."""
    service_tier: str | None = None
    """The provider's class of service, as it reported it, which can change the price."""
    reasoning_bytes: int = 0
    """Reasoning is billed but not kept, so an estimate needs its size."""
    is_cut: bool = False
    """The stream ended early, so any usage is only a running count."""
    spans: list[dict[str, Any]] = Field(default_factory=list)
    """A model worker's own, as columns of `tierline.spans`."""
    embeddings: list[str] = Field(default_factory=list)
    """From a learned tier, a unit vector for each message: base64 of little-endian float16."""

    def as_message(self) -> Message:
        if not self.tool_calls:
            return {"role": "assistant", "content": self.text}
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments or "{}"},
            }
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text or None, "tool_calls": calls}


class EngineError(Exception):
    """A tier gave no answer."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        retryable: bool = False,
        retry_after_s: float | None = None,
        partial: ModelAnswer | None = None,
        timing: Timing | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable
        self.retry_after_s = retry_after_s
        # Set when the server may have worked, and so billed: what had arrived by the failure.
        self.partial = partial
        self.timing = timing or (partial.timing if partial else Timing())


class Load(BaseModel, frozen=True):
    """What a tier says of itself; None where it does not."""

    instances: int | None = None
    server_queue_depth: float | None = None
    kv_cache_use: float | None = None


class Drafts(Protocol):
    """Where an engine sends an answer's text as it comes, for those who follow the task."""

    def write(self, attempt_id: str, text: str) -> None: ...

    def finish(self, attempt_id: str) -> None:
        """Due once the call has ended, however it did."""


class Engine(Protocol):
    def load(self) -> Load:
        """Recent, and quick: it is asked before steps. Never raises."""

    def call(self, request: ModelRequest, *, attempt_id: str, timeout_s: float) -> ModelAnswer:
        """Make one call that may be billed, with no retry. Raises EngineError."""
