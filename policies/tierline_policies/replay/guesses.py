"""What a call that was never made could have cost."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tierline_policies.replay.history import History, PastStep, Spent, StepKey, Tokens

# Another tier's tokeniser makes this much more or less of the same prompt.
_TOKENISER_SPREAD = 0.25


class Guess(NamedTuple):
    low: Spent
    likely: Spent
    high: Spent


class Guesses:
    def __init__(self, history: History) -> None:
        self._tiers = history.tiers
        times: dict[tuple[str, StepKey | None], list[float]] = defaultdict(list)
        sizes: dict[tuple[str, StepKey], list[tuple[float, int]]] = defaultdict(list)
        for step in history.steps():
            if counter := _counted_by(step):
                sizes[counter, step.key].append((step.tokens.input, step.facts.input_tokens))
            for call in step.calls:
                if call.state != "failed":
                    times[call.tier, step.key].append(call.ms)
                    times[call.tier, None].append(call.ms)
        self._times = {
            place: np.percentile(ms, [1, 50, 99]).tolist() for place, ms in times.items()
        }
        self._billed_per_estimated = {
            place: sum(billed for billed, _ in pairs) / (sum(guess for _, guess in pairs) or 1)
            for place, pairs in sizes.items()
        }

    def call(self, step: PastStep, tier: str, most_output_tokens: int | None = None) -> Guess:
        """The answer may be of any length up to its cap, and the prompt cached as it was or not."""
        card, tokens = self._tiers[tier], step.tokens
        if not _counted_by(step):
            # A gateway's own prompt, or a script that is dear in tokens, is not in the estimate.
            scale = self._billed_per_estimated.get((tier, step.key), 1)
            tokens = tokens._replace(input=tokens.input * scale)
        elsewhere = self._times.get((tier, None), [card.timeout_ms] * 3)
        times = self._times.get((tier, step.key), [0, *elsewhere[1:]])
        cap = most_output_tokens or max(step.facts.max_output_tokens, tokens.output)
        fewest = Tokens(tokens.input * (1 - _TOKENISER_SPREAD), 1, tokens.cached)
        likely = tokens._replace(output=min(tokens.output, cap))
        most = Tokens(tokens.input * (1 + _TOKENISER_SPREAD), cap, 0, tokens.cache_write)
        cases = zip((fewest, likely, most), times, strict=True)
        return Guess(*(Spent(card.price_usd(size, ms), ms) for size, ms in cases))


def _counted_by(step: PastStep) -> str | None:
    """The tier whose count its tokens are. With none, they are the estimate in its facts."""
    for call in reversed(step.calls):
        tier = step.facts.tiers.get(call.tier)
        if call.state != "failed" and not (call.is_repair or (tier and tier.is_learned)):
            return call.tier
    return None
