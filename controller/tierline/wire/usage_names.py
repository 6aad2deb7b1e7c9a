"""What providers and tracing libraries call the figures of a call's usage.

A name is matched by its words, in any order and spelling: `prompt_tokens_details.cached_tokens`,
`cache_read.input_tokens` and `inputTokenDetails.cacheReadTokens` all come down to `cache`.
"""

import re
from functools import lru_cache

SERVER_TOOL = "server tool "
UNBILLED, UNKNOWN, UNKNOWN_FEE = "unbilled", "unknown", "unknown fee"

# Tokens that may have a rate of their own, NAME_usd_per_mtok, and the counts that include them.
# A part stands before any other that includes it.
TOKEN_PARTS = {
    "cached_audio": ("cached_input", "audio_input", "input"),
    "cache_write_1h": ("cache_write", "input"),
    "cache_write_12h": ("cache_write", "input"),
    "audio_input": ("input",),
    "image_input": ("input",),
    "video_input": ("input",),
    "audio_output": ("output",),
    "image_output": ("output",),
}

_SYNONYMS = {
    "prompt": "input",
    "completion": "output",
    "completions": "output",
    "candidates": "output",
    "cached": "cache",
    "creation": "write",
    "thinking": "reasoning",
    "thoughts": "reasoning",
}
# LangChain puts these before a name, or gives them a count of their own.
SERVICE_TIER_WORDS = ("priority", "flex")
_FILLER = {
    *("tokens", "token", "count", "details", "num", "read", "hit", "ephemeral", "ttl", "modality"),
    *SERVICE_TIER_WORDS,
}
# Each figure, and the words that mean it.
_FIGURES = {
    "input": ("input", "total input"),
    "output": ("output", "total output"),
    "total": ("total", ""),
    "uncached_input": ("cache miss", "no cache"),
    "cached_input": ("cache", "cache content", "cache text"),
    "cache_write": ("cache write",),
    "cache_write_short": ("cache write 5m", "cache write 30m", "input 5m", "input 30m"),
    "cache_write_1h": ("cache write 1h", "input 1h"),
    "cache_write_12h": ("cache write 12h", "input 12h"),
    "tool_input": ("tool use input", "tool use", "tool input"),
    "audio_input": ("audio input",),
    "cached_audio": ("cache audio",),
    "image_input": ("image input",),
    "video_input": ("video input",),
    "reasoning": ("reasoning", "reasoning output"),
    "audio_output": ("audio output", "audio"),
    "image_output": ("image output",),
    SERVER_TOOL + "web_search": ("web searches", "search queries"),
    UNBILLED: ("cache image", "cache video"),
    "cost": (
        *("cost", "total cost", "cost amount", "cost usd", "estimated cost"),
        "logfire ai gateway cost",
    ),
    "cost_ticks": ("cost in usd ticks",),
    "input_cost": ("input cost",),
    "output_cost": ("output cost",),
    "upstream_cost": ("upstream inference cost",),
    "is_byok": ("is byok",),
    "currency": ("cost currency", "currency"),
    "service_tier": ("service tier",),
    "speed": ("speed",),
    "region": ("inference geo",),
}
_FIGURE_OF = {frozenset(words.split()): f for f, each in _FIGURES.items() for words in each}
# A figure with one of these is a time, or a part of another count that has the same rate.
_UNBILLED_WORDS = {"time", "ms", "latency", "duration", "per", "text", "document", "prediction"}
_FEE_WORDS = {"cost", "fee", "fees", "usd", "price", "charge", "surcharge", "credits"}
_SERVER_TOOL = re.compile(r"(?:^|\.)([a-z_]{1,40})_requests$")
_WORD = re.compile(r"[a-z0-9]+|[A-Z][a-z0-9]+|[A-Z]+")


@lru_cache(maxsize=4096)
def figure_named(name: str) -> str:
    """A key of `_FIGURES`, SERVER_TOOL and the tool's name, UNBILLED, UNKNOWN or UNKNOWN_FEE."""
    if tool := _SERVER_TOOL.search(name):
        return SERVER_TOOL + tool[1]
    words = {_SYNONYMS.get(word, word) for word in map(str.lower, _WORD.findall(name))} - _FILLER
    if "write" in words:
        words.add("cache")
    if "cache" in words:
        words.discard("input")
    if figure := _FIGURE_OF.get(frozenset(words)):
        return figure
    if words >= {"traffic", "type"}:
        return "service_tier"
    if "pages" in words or (words & {"audio", "video"} and "duration" in words):
        return UNKNOWN
    if words & _FEE_WORDS:
        return UNKNOWN_FEE
    return UNBILLED if words & _UNBILLED_WORDS else UNKNOWN
