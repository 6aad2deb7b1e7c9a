"""Notices a prompt that a server cut to fit, and answered without saying so."""

from tierline.config.tier import Tier
from tierline.wire.model import EngineError, Message, ModelAnswer, ModelRequest


def check_prompt_was_read(tier: Tier, request: ModelRequest, answer: ModelAnswer) -> None:
    usage = answer.usage
    if usage is None or tier.context_tokens is None:
        return
    has_filled_context = usage.input_tokens + usage.output_tokens > tier.context_tokens
    # Whole messages are dropped too, which leaves room. A word is at least one token.
    has_lost_words = usage.input_tokens < sum(map(_count_words, request.messages))
    if has_filled_context or has_lost_words:
        raise EngineError(
            "context_overflow",
            f"the server cut the prompt to fit its context, and read {usage.input_tokens} tokens; "
            "shorten the prompt, or raise the server's context length and `context_tokens`",
            partial=answer,
        )


def _count_words(message: Message) -> int:
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    return sum(len(str(part.get("text") or "").split()) for part in parts if isinstance(part, dict))
