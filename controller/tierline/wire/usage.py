"""Reads a call's usage, from a server's reply or from a span, and says what is in doubt."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import combinations, takewhile
from typing import Any

from tierline.wire.model import Usage
from tierline.wire.usage_names import (
    SERVER_TOOL,
    SERVICE_TIER_WORDS,
    TOKEN_PARTS,
    UNBILLED,
    UNKNOWN,
    UNKNOWN_FEE,
    figure_named,
)

DO_NOT_ADD_UP = "its token counts do not add up"

# Past these a figure is a mistake.
_MOST_TOKENS = 10**9
_MOST_USD = 10**6
_TICKS_PER_USD = 10**10
_DEEPEST = 4
_LABELS = ("currency", "service_tier", "speed", "region", "is_byok")
_COSTS = ("cost", "cost_ticks", "input_cost", "output_cost", "upstream_cost")
_ANYWHERE = (None, "global", "not_available")
# Their output count may leave out thinking, which is billed as output all the same.
_THINKS_APART = re.compile("gemini|gemma|grok", re.IGNORECASE)
_SEARCHES = re.compile("-search-(preview|api)")
# Anthropic's names, beside which an input count may or may not include the cache.
_ANTHROPICS = ("cache_read_input_tokens", "cache_creation_input_tokens")
# Keys that mark a provider's own shape, and the provider whose extractor in genai-prices reads it.
_NATIVE_SHAPES = (
    ({"promptTokenCount"}, "google"),
    ({"inputTokens", "cacheReadInputTokens"}, "aws"),
    ({"inputTokens", "cacheWriteInputTokens"}, "aws"),
    *(({"input_tokens", name}, "anthropic") for name in _ANTHROPICS),
)


def read_body(body: Any, model: str = "", *, is_input_only: bool = False) -> Usage | None:
    """Reads a `usage` object, as a provider or a gateway writes it."""
    if not isinstance(body, dict):
        return None
    said = dict(flattened(body))
    provider = next((name for keys, name in _NATIVE_SHAPES if keys <= body.keys()), None)
    # A gateway that adds a total has made a shape of its own.
    if provider and "total_tokens" not in body:
        said = _extract(provider, body, said)
    return read_usage(said.items(), model, is_input_only=is_input_only)


def _extract(provider_id: str, body: dict[str, Any], said: dict[str, Any]) -> dict[str, Any]:
    """Reads usage in a provider's own shape. `said` is `body` flattened; what is not read stays."""
    # Slow to load, and most replies do not need it.
    from genai_prices.data_snapshot import get_snapshot

    provider = get_snapshot().find_provider(None, provider_id, None)
    extractor = next(each for each in provider.extractors or [] if each.api_flavor == "default")
    try:
        counts = vars(extractor.extract({str(extractor.root): body})[1])
    except (ValueError, TypeError, ArithmeticError):
        return {}
    paths = (
        [each.path] if isinstance(each.path, str) else each.path for each in extractor.mappings
    )
    # A path through a list stands for all of that list.
    read = tuple(".".join(map(str, takewhile(lambda key: type(key) is str, p))) for p in paths)
    return {name: value for name, value in said.items() if not name.startswith(read)} | counts


def read_usage(
    said: Iterable[tuple[str, Any]],
    model: str = "",
    *,
    is_cache_apart: bool = False,
    is_input_only: bool = False,
) -> Usage | None:
    """None if it gives neither a cost nor both counts: half would be priced as the whole.

    `is_cache_apart` is for a source whose input count is known to leave the cache out.
    """
    figures = _Figures(said)
    counts = figures.counts
    if is_input_only:
        counts.setdefault("output", 0)
        counts.setdefault("input", counts.get("total", -1))
    usd = _reported_usd(figures)
    has_both = counts.get("input", -1) >= 0 and counts.get("output", counts.get("total", -1)) >= 0
    if has_both:
        _reconcile(figures, model, is_cache_apart)
    elif usd is None:
        return None
    else:
        counts.clear()
    labels = figures.labels
    is_fast = labels.get("speed") == "fast"
    # A provider's own figure for the cost covers whatever it counted.
    doubts = figures.cost_doubts + ([] if usd else figures.count_doubts)
    return Usage(
        input_tokens=counts["input"],
        output_tokens=counts["output"],
        cached_input_tokens=counts["cached_input"],
        cache_write_tokens=counts["cache_write"],
        reasoning_tokens=min(counts["reasoning"], counts["output"]),
        parts={name: n for name, n in counts.items() if n and name in TOKEN_PARTS},
        server_tools=figures.server_tools,
        service_tier="fast" if is_fast else labels.get("service_tier"),
        billed_region=None if labels.get("region") in _ANYWHERE else labels["region"],
        reported_usd=usd,
        doubts=tuple(dict.fromkeys(doubts)),
    )


def fullest(one: Usage, other: Usage) -> Usage:
    """From two records of one call, each of which may lack what the other has."""

    def more(a: Any, b: Any) -> Any:
        if isinstance(a, dict):
            return {name: max(a.get(name, 0), b.get(name, 0)) for name in a | b}
        if isinstance(a, tuple):
            return tuple(dict.fromkeys(a + b))
        return max(a, b) if isinstance(a, int) else a or (a if b is None else b)

    return Usage(**{name: more(value, getattr(other, name)) for name, value in one})


def with_search(usage: Usage, model: str, *, is_asked: bool = False) -> Usage:
    """On chat completions, OpenAI bills a search for each call and leaves it out of the usage."""
    if "web_search" in usage.server_tools or not (is_asked or _SEARCHES.search(model)):
        return usage
    return usage.model_copy(update={"server_tools": usage.server_tools | {"web_search": 1}})


def flattened(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list) and depth < _DEEPEST:
        items: Iterable[Any] = value.items() if isinstance(value, dict) else enumerate(value)
        for name, part in items:
            yield from flattened(part, f"{path}.{name}" if path else str(name), depth + 1)
    elif value is not None:
        yield path, value


def as_number(value: Any, below: int) -> Decimal | None:
    if type(value) not in (int, float, str, Decimal):
        return None
    try:
        number = Decimal(str(value))
        return number if 0 <= number < below else None
    except ArithmeticError:
        return None


def as_count(value: Any) -> int | None:
    if type(value) is int:
        return value if 0 <= value < _MOST_TOKENS else None
    number = as_number(value, _MOST_TOKENS)
    return int(number) if number is not None and number == int(number) else None


def _printable(text: Any) -> str:
    """A doubt is stored for good, so it takes only what looks like a name."""
    return re.sub(r"[^A-Za-z0-9_.-]", "", str(text)[:60])


class _Figures:
    def __init__(self, said: Iterable[tuple[str, Any]]) -> None:
        self.counts: Counter[str] = Counter()
        """-1 for an input or output count that is no count."""
        self.costs: dict[str, Decimal] = {}
        self.labels: dict[str, str] = {}
        self.server_tools: dict[str, int] = {}
        self.cache_names: list[str] = []
        self.has_chat_names = False
        """Chat servers disagree on reasoning. The tracing conventions put it in the output."""
        self.unknown_fees: list[str] = []
        self.count_doubts: list[str] = []
        self.cost_doubts: list[str] = []
        for name, value in said:
            if (figure := figure_named(name[:200])) != UNBILLED and value is not None:
                self._add(name, figure, value)

    def _add(self, name: str, figure: str, value: Any) -> None:
        """Of two names for one figure the larger counts, since a gateway may leave one at 0."""
        if figure in _LABELS:
            self.labels[figure] = _printable(value).lower()
        elif figure in _COSTS:
            most = _MOST_USD * (_TICKS_PER_USD if figure == "cost_ticks" else 1)
            if (amount := as_number(value, most)) is not None:
                self.costs[figure] = max(amount, self.costs.get(figure, amount))
            else:
                self.cost_doubts.append(f"its usage has no amount in {_printable(name)}")
        elif figure == UNKNOWN_FEE:
            self.unknown_fees += [name] if re.search("[1-9]", str(value)) else []
        elif figure == UNKNOWN:
            # Only a few, since a list gives a name to each of its items.
            if as_number(value, _MOST_TOKENS) and len(self.count_doubts) < 3:
                self.count_doubts.append(f"its usage has an unknown field, {_printable(name)}")
        elif (count := as_count(value)) is None:
            self.count_doubts.append(f"its usage has no count in {_printable(name)}")
            if figure in ("input", "output"):
                self.counts.setdefault(figure, -1)
        elif figure.startswith(SERVER_TOOL):
            self.server_tools |= {figure.removeprefix(SERVER_TOOL): count} if count else {}
        else:
            self.counts[figure] = max(count, self.counts[figure])
            self.has_chat_names |= name == "completion_tokens"
            if count and figure in ("cached_input", "cache_write"):
                self.cache_names.append(name)
            if name.endswith(SERVICE_TIER_WORDS):
                self.labels.setdefault("service_tier", re.split("[._]", name)[-1])


def _reconcile(figures: _Figures, model: str, is_cache_apart: bool) -> None:
    """Makes `input` include the cache, and `output` the reasoning, whichever way they came."""
    counts, doubt = figures.counts, figures.count_doubts.append
    by_lifetime = counts["cache_write_short"] + counts["cache_write_1h"] + counts["cache_write_12h"]
    if by_lifetime > counts["cache_write"] > 0:
        doubt(DO_NOT_ADD_UP)
    counts["cache_write"] = max(counts["cache_write"], by_lifetime)
    cache, reasoning = counts["cached_input"] + counts["cache_write"], counts["reasoning"]
    has_output = "output" in counts
    thinks_apart = bool(_THINKS_APART.search(model))
    has_anthropics_names = bool(figures.cache_names) and all(
        name.endswith(_ANTHROPICS) for name in figures.cache_names
    )

    # What the total has beyond input and output shows which counts lie apart from them.
    gap = counts["total"] and counts["total"] - counts["input"] - counts["output"]
    spare = {"tool_input": counts["tool_input"], "reasoning": reasoning, "cache": cache}
    suspects = [name for name, n in spare.items() if n and not (name == "cache" and thinks_apart)]
    choices = (each for size in range(4) for each in combinations(suspects, size))
    apart = set(next((each for each in choices if sum(map(spare.__getitem__, each)) == gap), ()))
    gap -= sum(spare[name] for name in apart)

    if "uncached_input" in counts:
        is_cache_apart = counts["uncached_input"] == counts["input"]
        if not is_cache_apart and counts["uncached_input"] + cache != counts["input"]:
            doubt(DO_NOT_ADD_UP)
    if cache and "cache" not in apart:
        if is_cache_apart or cache > counts["input"]:
            apart.add("cache")
            gap -= cache if gap >= cache else 0
            if not (is_cache_apart or has_anthropics_names or "claude" in model.lower()):
                doubt(DO_NOT_ADD_UP)
        elif has_anthropics_names and not (counts["total"] or "uncached_input" in counts):
            doubt("its usage does not say whether the input count includes the cache")
    if reasoning > counts["output"] + max(gap, 0) and "reasoning" not in apart:
        apart.add("reasoning")
        if not thinks_apart:
            doubt(DO_NOT_ADD_UP)
    elif reasoning and thinks_apart and figures.has_chat_names and not counts["total"]:
        doubt("its usage does not say whether the output count includes the reasoning")
    if gap < 0 or (gap and has_output and not thinks_apart):
        doubt(DO_NOT_ADD_UP)

    counts["input"] += sum(spare[name] for name in apart - {"reasoning"})
    counts["output"] += max(gap, 0) + (reasoning if "reasoning" in apart else 0)
    if gap > 0 and has_output and not reasoning:
        counts["reasoning"] = gap
    if any(
        counts[part] > counts[whole] for part, wholes in TOKEN_PARTS.items() for whole in wholes
    ):
        doubt(DO_NOT_ADD_UP)


def _reported_usd(figures: _Figures) -> Decimal | None:
    costs, doubt = figures.costs, figures.cost_doubts.append
    usd = costs.get("cost")
    if usd is None and "cost_ticks" in costs:
        usd = costs["cost_ticks"] / _TICKS_PER_USD
    if usd is None and "input_cost" in costs:
        has_both = "output_cost" in costs or figures.counts.get("output") == 0
        usd = costs["input_cost"] + costs.get("output_cost", 0) if has_both else None
    for name in figures.unknown_fees:
        # What stands under a cost is its breakdown.
        if usd is None or not name.startswith(("cost.", "cost_details.", "costDetails.")):
            doubt(f"its usage has an unknown fee, {_printable(name)}")
            break
    if usd is not None and figures.labels.get("currency", "usd") != "usd":
        doubt("it reports its cost in another currency than US dollars")
        return None
    if usd is not None and figures.labels.get("is_byok") == "true":
        # With the user's own key at the provider, `cost` is only OpenRouter's fee.
        if "upstream_cost" not in costs:
            doubt("it reports the gateway's fee, but not what the provider charged")
            return None
        usd += costs["upstream_cost"]
    return usd
