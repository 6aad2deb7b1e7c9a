"""The options: the config's tiers, and an example for each of CPU, GPU and API that it lacks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from tierline.config.model import Config
from tierline.config.prices import Price, in_force
from tierline.config.tier import Tier, WorkerTier
from tierline.engines.registry import ENGINES
from tierline.planning import measures
from tierline.planning.bench_file import Benched
from tierline.planning.origins import Candidate, Origins, Source
from tierline.planning.traffic import StoredStep
from tierline_policies.capacity.model import Hardware, Kind, Offer

KINDS: tuple[Kind, ...] = ("api", "cpu", "gpu")
_EXAMPLES: dict[str, float] = {
    "api-input-usd-per-mtok": 2,
    "api-output-usd-per-mtok": 8,
    "cpu-usd-per-hour": 0.08,
    "cpu-tokens-per-s": 30,
    "cpu-prefill-tokens-per-s": 200,
    "gpu-usd-per-hour": 1,
    "gpu-tokens-per-s": 50,
    "gpu-prefill-tokens-per-s": 2000,
    "gpu-slots": 8,
}
_WORKERS_CONTEXT_TOKENS = 8192
_USUAL_LIFETIME: Candidate = (3, "assumption", "")


@dataclass(frozen=True)
class Option:
    name: str
    kind: Kind
    tier: Tier | None = None
    benched: Benched | None = None

    @property
    def is_learned(self) -> bool:
        described = self.tier or (self.benched and ENGINES.get(self.benched.engine))
        return bool(described and described.is_learned)


@dataclass(frozen=True)
class Tokens:
    """A call's means."""

    input: float
    output: float
    cached_share: float = 0


def find_options(config: Config | None, bench: Sequence[Benched]) -> list[Option]:
    """The API to compare with comes first."""
    options = []
    for name, tier in (config.tiers if config else {}).items():
        kind: Kind = "api" if not tier.is_hardware else "cpu" if tier.has_workers else "gpu"
        benched = (each for each in bench if tier.has_workers and each.model == tier.model)
        options.append(Option(name, kind, tier, next(benched, None)))
    for each in bench:
        if not any(option.benched and option.benched.model == each.model for option in options):
            is_free = each.tier and all(option.name != each.tier for option in options)
            options.append(Option(str(each.tier if is_free else each.model), "cpu", None, each))
    for kind in KINDS:
        if not any(option.kind == kind and not option.is_learned for option in options):
            is_taken = any(option.name == kind for option in options)
            options.append(Option(f"another {kind}" if is_taken else kind, kind))
    baseline = config and config.baseline
    return sorted(options, key=lambda option: (option.name != baseline, KINDS.index(option.kind)))


class Offers:
    """Works out how each option would serve a step."""

    def __init__(self, origins: Origins, config: Config | None, stored: Sequence[StoredStep]):
        self._origins = origins
        self._config = config
        self._stored = stored
        self._now = datetime.now(UTC)

    def offer(self, option: Option, name: str, tokens: Tokens, step: StoredStep | None) -> Offer:
        about, kind, tier = f"{option.name} for {name}", option.kind, option.tier
        pick = self._origins.pick
        own = step if tier else None
        quality = pick(
            about, f"{kind}-quality", measures.quality(own, option.name) if own else None
        )
        offer = Offer(option.name, kind, quality=quality, barred=self._bar(option, step))
        if not option.is_learned:
            limits: list[Candidate] = [(tier.context_tokens if tier else None, "config", "")]
            if kind == "cpu":
                limits.append((_WORKERS_CONTEXT_TOKENS, "assumption", "a model worker's default"))
            offer = replace(offer, context_tokens=pick(about, f"{kind}-context-tokens", *limits))
        if own and (sums := own.by_tier.get(option.name)):
            offer = replace(
                offer,
                rejected_share=sums["rejected"] / (sums["answers"] or 1),
                cached_share=sums["timed_cached_tokens"] / (sums["timed_input_tokens"] or 1),
                network_s=measures.call_s(own, option.name, "network_ms") or 0,
            )
            if offer.rejected_share:
                pick(about, "rejected-share", (offer.rejected_share, "measured", "of its answers"))
        offer = self._with_speeds(offer, option, about, tokens, own)
        if kind == "api":
            return replace(offer, usd_per_call=self._usd_per_call(option, about, tokens))
        return replace(offer, hardware=self._hardware(option), slots=self._slots(option))

    def _with_speeds(
        self, offer: Offer, option: Option, about: str, tokens: Tokens, step: StoredStep | None
    ) -> Offer:
        kind, writes = option.kind, not option.is_learned
        prefill_name, decode_name = f"{kind}-prefill-tokens-per-s", f"{kind}-tokens-per-s"
        found: list[tuple[float | None, float | None, Source, str]] = []
        if option.benched:
            threads = option.tier.threads if isinstance(option.tier, WorkerTier) else None
            run = option.benched.run_at(threads)
            how = f"threads: {run.threads}"
            found.append((run.prefill_tokens_per_s, run.decode_tokens_per_s, "bench", how))
        if step and not writes and (seconds := measures.call_s(step, option.name, "inference_ms")):
            found.append((tokens.input / seconds or None, None, "measured", "on this step"))
        if step:
            for steps, how in (([step], "on this step"), (self._stored, "on other steps")):
                prefill, decode = measures.speeds(steps, option.name, writes=writes)
                how += ", with prefill in it" * (prefill is None)
                found.append((prefill, decode, "measured", how))
        found.append((_EXAMPLES.get(prefill_name), _EXAMPLES.get(decode_name), "example", ""))
        # Both from one source, or prefill could be counted twice.
        prefill, decode, source, how = next((f for f in found if f[1 if writes else 0]), found[-1])
        if not writes:
            self._origins.pick(about, "embedded-tokens-per-s", (prefill, source, how))
            return replace(offer, prefill_tokens_per_s=prefill, cached_share=0)
        decode = self._origins.pick(about, decode_name, (decode, source, how))
        if prefill or prefill_name in self._origins.given:
            prefill = self._origins.pick(about, prefill_name, (prefill, source, how))
        return replace(offer, prefill_tokens_per_s=prefill, tokens_per_s=decode)

    def _bar(self, option: Option, step: StoredStep | None) -> str | None:
        if step and option.is_learned and not step.of(option.name, "answers"):
            return "a learned tier picks among fixed choices, and has never answered this step"
        if not (step and step.calls and option.tier and self._config):
            return None
        classes = {(call["data_class"], call["other_class"]) for call in step.calls}
        bars = [
            self._config.region_bar([name for name in pair if name], option.tier.region)
            for pair in sorted(classes, key=str)
        ]
        return bars[0] if all(bars) else None

    def _usd_per_call(self, option: Option, about: str, tokens: Tokens) -> float:
        price, how = option.tier.price_at(self._now) if option.tier else None, ""
        if option.tier and price is None:
            price = option.tier.listing().price(self._now, round(tokens.input), None)
            how = "the provider's list price"

        def rate(part: str) -> float:
            name = f"api-{part}-usd-per-mtok"
            listed = float(getattr(price, f"{part}_usd_per_mtok")) if price else None
            example: Candidate = (_EXAMPLES[name], "example", "")
            return self._origins.number(about, name, (listed, "config", how), example)

        input_rate = rate("input")
        is_own_rate = "api-input-usd-per-mtok" not in self._origins.given
        if price and is_own_rate and price.cached_input_usd_per_mtok is not None:
            cached_rate = float(price.cached_input_usd_per_mtok)
            input_rate -= tokens.cached_share * (input_rate - cached_rate)
        return (tokens.input * input_rate + tokens.output * rate("output")) / 1e6

    def _hardware(self, option: Option) -> Hardware:
        kind, number, given = option.kind, self._origins.number, self._origins.given
        name, price = option.name, None
        if option.tier and self._config:
            name = self._config.machine_of(option.name) or name
            today = self._now.astimezone(ZoneInfo(self._config.timezone)).date()
            price = in_force(self._config.all_machines()[name].price, today)
        hourly: Candidate = (_EXAMPLES[f"{kind}-usd-per-hour"], "example", "rented")
        if price and price.purchase_usd is not None:
            hourly = (float(price.running_usd_per_hour or 0), "config", "running costs")
        elif given.get(f"{kind}-purchase-usd"):
            hourly = (0, "assumption", "no power, space or support is counted")
        elif price:
            hourly = (_of(price, "usd_per_hour"), "config", "")
        hardware = Hardware(name, number(option.name, f"{kind}-usd-per-hour", hourly))
        if not given.get(f"{kind}-purchase-usd", _of(price, "purchase_usd")):
            return hardware
        purchase: Candidate = (_of(price, "purchase_usd"), "config", "as if it were yet to buy")
        lifetime: Candidate = (_of(price, "lifetime_years"), "config", "")
        return replace(
            hardware,
            purchase_usd=number(option.name, f"{kind}-purchase-usd", purchase),
            lifetime_years=number(option.name, f"{kind}-lifetime-years", lifetime, _USUAL_LIFETIME),
        )

    def _slots(self, option: Option) -> float:
        tier, name = option.tier, f"{option.kind}-slots"
        slots: Candidate = (1, "assumption", "one request at a time")
        if tier and self._config:
            machine = self._config.machines.get(tier.machine or "")
            instances = (machine.instances or 1) if machine else tier.instances
            at_once = tier.instances if tier.has_workers else tier.max_concurrency
            if at_once:
                key = "workers" if tier.has_workers else "max_concurrency"
                slots = (max(at_once / instances, 1), "config", f"{key} for each instance")
        elif name in _EXAMPLES and f"{option.kind}-tokens-per-s" not in self._origins.given:
            slots = (_EXAMPLES[name], "example", "")
        return self._origins.number(option.name, name, slots)


def _of(price: Price | None, key: str) -> float | None:
    value = getattr(price, key, None)
    return None if value is None else float(value)
