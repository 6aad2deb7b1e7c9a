"""Keeps the OpenAI Agents SDK from uploading its traces, which hold prompts, to OpenAI.

It does so by default and by a client of its own, which residency does not govern.
"""

import functools
import os
import sys
from types import ModuleType

from wrapt import register_post_import_hook

_DISABLED = "OPENAI_AGENTS_DISABLE_TRACING"
# Tells a runner that `tierline up` started that the variable above is not the user's.
_DISABLED_BY_US = "TIERLINE_DISABLED_AGENTS_TRACING"


@functools.cache
def stop_sdk_uploads() -> None:
    """Before or after the SDK is imported."""
    if os.environ.get(_DISABLED, "").lower() in ("0", "false"):
        return
    register_post_import_hook(_mute_uploader, "agents.tracing")
    # For child processes, which may never import Tierline.
    if os.environ.get(_DISABLED, "").lower() not in ("1", "true"):
        os.environ[_DISABLED] = os.environ[_DISABLED_BY_US] = "1"


def _mute_uploader(tracing: ModuleType) -> None:
    """Tracing itself stays on here, for the user's own processors and instrumentation."""
    if not hasattr(tracing, "set_trace_processors"):
        # A package of the user's own, with the same name.
        return
    uploader = sys.modules["agents.tracing.processors"].default_processor()
    uploader.on_trace_start = uploader.on_span_end = lambda item: None
    is_ours = _DISABLED_BY_US in os.environ
    if is_ours:
        os.environ.pop(_DISABLED, None)
    # The SDK reads its variable once, for its first trace. This one is never started.
    tracing.get_trace_provider().create_trace("tierline")
    if is_ours:
        os.environ[_DISABLED] = "1"
