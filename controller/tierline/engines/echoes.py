"""Takes a tier's key out of an answer, should its server send the key back."""

from tierline.base.secrets import HIDDEN, is_unmistakable
from tierline.wire.chat_stream import OnText
from tierline.wire.model import ModelAnswer


def without_key(answer: ModelAnswer, key: str | None) -> ModelAnswer:
    if key is None or not is_unmistakable(key):
        return answer

    def hidden_in(fields: dict[str, object]) -> dict[str, object]:
        return {
            name: text.replace(key, HIDDEN)
            for name, text in fields.items()
            if isinstance(text, str) and key in text
        }

    changes = hidden_in(vars(answer))
    if any(hidden_in(vars(call)) for call in answer.tool_calls):
        changes["tool_calls"] = [c.model_copy(update=hidden_in(vars(c))) for c in answer.tool_calls]
    return answer.model_copy(update=changes) if changes else answer


def passing_on_without_key(on_text: OnText, key: str | None) -> OnText:
    """Holds back an ending that may be the key's beginning, until the next piece tells."""
    if key is None or not is_unmistakable(key):
        return on_text
    held = ""

    def pass_on(piece: str) -> None:
        nonlocal held
        text = (held + piece).replace(key, HIDDEN)
        start = text.find(key[0], -len(key))
        while start >= 0 and not key.startswith(text[start:]):
            start = text.find(key[0], start + 1)
        text, held = (text, "") if start < 0 else (text[:start], text[start:])
        if text:
            on_text(text)

    return pass_on
