"""What a server's refusal means: whether to try again, and what to tell the user."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from tierline.base.secrets import hide, hide_one
from tierline.wire.model import EngineError, ModelAnswer, Timing

_NO_CREDIT = re.compile(
    "insufficient_quota|credit_balance_exhausted|billing_not_active"
    "|spend_limit_exceeded|organization_usage_limit_exceeded"
)
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|exceed_context|max_new_tokens`? must be"
    "|`inputs` must have less than",
    re.IGNORECASE,
)
_RATE_LIMITED = re.compile("rate_limit_exceeded|Model is overloaded")
# The second is Cloudflare's.
_GATEWAY_TIMEOUTS = (504, 524)


def classify(
    status: int, body: Any, headers: Mapping[str, str], timing: Timing, secret: str | None
) -> EngineError:
    """A refused request is free, but the model behind a gateway that gave up may well bill."""
    whole = str(body)
    retryable = False
    if status == 402 or _NO_CREDIT.search(whole):
        code, fix = "no_credit", "; add credit with the provider"
    elif status == 429:
        code, fix, retryable = "rate_limited", "", True
    elif status in (401, 403):
        code, fix = "unauthorised", "; check the key that `api_key_env` names"
    elif status == 404 or 300 <= status < 400:
        code, fix = "not_found", "; check the tier's `model` and `base_url`"
    elif status in _GATEWAY_TIMEOUTS:
        code, fix, retryable = "timeout", "; raise the gateway's time limit", True
    elif status in (408, 409) or status >= 500:
        code, fix, retryable = "server_error", "", True
    elif _CONTEXT_OVERFLOW.search(whole):
        code, fix = "context_overflow", "; shorten the prompt"
    else:
        code, fix = "bad_request", ""
    if (says := headers.get("x-should-retry")) and code != "no_credit":
        retryable = says == "true"
    return EngineError(
        code,
        f"HTTP {status} ({message_in(body, secret)}){fix}",
        retryable=retryable,
        retry_after_s=_retry_after_s(headers),
        partial=ModelAnswer(timing=timing) if code == "timeout" else None,
        timing=timing,
    )


def classify_in_reply(body: Any, timing: Timing, secret: str | None) -> EngineError | None:
    """The refusal that an error inside a 200 stands for; None if it is the server's fault."""
    code = body.get("code") if isinstance(body, dict) else None
    status = 429 if _RATE_LIMITED.search(str(body)) else code if code in (402, 429) else 400
    error = classify(status, body, {}, timing, secret)
    if error.code == "bad_request":
        return None
    error.args = (str(error).replace(f"HTTP {status}", "refused inside an HTTP 200", 1),)
    return error


def message_in(body: Any, secret: str | None) -> str:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message")):
        body = inner
    message = " ".join(hide(str(body or "no detail")).split())
    message = message.encode(errors="replace").decode()
    # Servers echo a wrong key, and this text is stored and shown.
    return (hide_one(message, secret, however_common=True) if secret else message)[:300]


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    try:
        if written := headers.get("retry-after-ms"):
            seconds = float(written) / 1000
        elif re.fullmatch(r"[\d.]+", written := headers.get("retry-after", "")):
            seconds = float(written)
        else:
            seconds = (parsedate_to_datetime(written) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return None
    return seconds if seconds > 0 else None
