"""What a loaded model is asked, and what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass

from tierline.wire.model import EngineError, ModelAnswer, ModelRequest

Outcome = ModelAnswer | EngineError


@dataclass(frozen=True)
class Question:
    request: ModelRequest
    timeout_s: float
    on_text: Callable[[str], None] | None = None
    """It gets the answer's text piece by piece, and may raise to stop the generation."""
    attempt_id: str | None = None
