"""The keys of tierline.yaml."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from tierline.base.durations import Seconds, to_seconds
from tierline.base.validation import Name, Strict, Usd
from tierline.config.evals import EvalSet
from tierline.config.prices import HumanRates, Machine, in_force
from tierline.config.tier import HttpAddress, RemoteTier, Tier, VariableName, WorkerTier
from tierline_policies.routing.conditions import Names
from tierline_policies.routing.policy import Identifier

_SCOPE = ("tenant", "feature", "workflow")
WebhookEvent = Literal[
    "completed", "failed", "cancelled", "question", "budget_alert", "quality_alert"
]
# A unit is required: `content: 30`, read as seconds, would destroy a month of content.
_TIME_TO_KEEP = r"^(task_end|forever|\d+(\.\d+)?\s*(ms|s|m|h|d))$"


class Budget(Strict):
    """A cap on a tenant, a feature, a workflow or any mix. With none, it is on everything."""

    tenant: Name | None = None
    feature: Name | None = None
    workflow: Name | None = None
    per: Literal["day", "month"]
    usd: Usd
    overflow: bool = False
    """Caps only what steps spend because their tier was full, or a rule on load sent them away."""
    alert_at: list[Annotated[float, Field(gt=0, le=1)]] = [0.8, 1]
    """The shares of the cap at which to send an alert."""

    def __str__(self) -> str:
        scope = [f"{key} {value}" for key, value in self if key in _SCOPE and value]
        period = "daily" if self.per == "day" else "monthly"
        period += " overflow" if self.overflow else ""
        return f"the {period} cap of ${self.usd:f} on {', '.join(scope) or 'everything'}"


class Tenant(Strict):
    tiers: list[str]


class Redaction(Strict):
    """Lets workflows mark text that they have redacted as a lower class."""

    of: Name
    to: Name
    workflows: Names | None = None


class Webhook(Strict):
    url: HttpAddress
    secret_env: VariableName
    """The variable that holds the secret with which messages are signed."""
    events: list[WebhookEvent] | None = None
    """By default, all."""
    region: Name | None = None


class ExampleFile(Strict):
    file: str
    text: Name = "text"
    label: Name = "label"
    """This and `text` name the file's columns."""
    encoding: str | None = None


_Examples = Annotated[
    ExampleFile,
    BeforeValidator(
        lambda value: {"file": value} if isinstance(value, str) else value,
        json_schema_input_type=str | ExampleFile,
    ),
]


class Learning(Strict):
    examples: dict[Name, _Examples] = {}
    """By `STEP` or `WORKFLOW/STEP`. They teach every tenant's model."""
    share: Literal["all"] | list[list[Name]] = []
    """Groups of tenants that learn from each other's tasks."""
    max_examples: int = Field(default=3000, ge=100, le=8000)
    """The newest are trained on. Time grows with the cube of this, and memory with its square."""

    @field_validator("share", mode="before")
    @classmethod
    def _is_all_or_groups(cls, share: object) -> object:
        groups = share if isinstance(share, list) else None
        if share == "all":
            return share
        if groups is None or not all(group and isinstance(group, list) for group in groups):
            raise ValueError("write `all`, or groups of tenants such as [[acme, globex]]")
        names = [str(name) for group in groups for name in group]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"tenant '{twice}' is listed twice; keep it in one group")
        return share

    def tenants_with(self, tenant: str) -> tuple[str, ...]:
        """Those that share this one's models; empty for all."""
        if self.share == "all":
            return ()
        return tuple(sorted(next((group for group in self.share if tenant in group), [tenant])))

    def examples_key(self, workflow: str, step: str) -> str | None:
        return next((key for key in (f"{workflow}/{step}", step) if key in self.examples), None)


def _is_time_to_keep(written: object) -> str:
    if not isinstance(written, str) or not re.fullmatch(_TIME_TO_KEEP, written):
        raise ValueError(
            f"{written!r} is not a time to keep it for; write 30d, 12h, task_end or forever"
        )
    _to_timedelta(written)
    return written


def _to_timedelta(written: str) -> timedelta | None:
    if written == "forever":
        return None
    return timedelta(seconds=0 if written == "task_end" else to_seconds(written))


Keep = Annotated[
    str,
    BeforeValidator(_is_time_to_keep),
    WithJsonSchema({"type": "string", "pattern": _TIME_TO_KEEP}),
]


class Retention(Strict):
    """How long to keep each part after a task ends: a time with a unit, `task_end` or `forever`."""

    content: Keep = "forever"
    """Inputs, prompts, answers, signals, labels and the text of errors."""
    output: Keep | None = None
    """The task's own result. By default, as `content`."""
    spans: Keep = "forever"
    drafts: Literal["on_request"] | bool = "on_request"
    """Who gets unchecked text: readers that ask; if true, all that do not decline; or none."""

    def shows_drafts(self, asked: bool | None) -> bool:
        """To a reader, who may not have said."""
        return self.drafts is True if asked is None else asked and self.drafts is not False

    def lengths(self) -> dict[str, timedelta | None]:
        """By part. None is for ever, and zero is the task's end."""
        written = self.model_dump(exclude={"drafts"}) | {"output": self.output or self.content}
        return {part: _to_timedelta(keep) for part, keep in written.items()}


class Exporter(Strict):
    url: HttpAddress
    """An OTLP/HTTP endpoint for traces, with its path, as in http://localhost:4318/v1/traces."""
    headers_env: VariableName | None = None
    """The variable that holds its headers, written as OTEL_EXPORTER_OTLP_HEADERS is."""
    region: Name | None = None


class Traces(Strict):
    prompts: bool = False
    """Keeps prompts, answers and any other text on spans."""
    keep_attributes: list[Name] = []
    """Attributes whose text is kept all the same. `*` matches any part of a name."""
    export: dict[Identifier, Exporter] = {}


class RunnerSettings(Strict):
    threads: int = Field(default=32, ge=1, le=2000)
    """How many tasks one runner works on at once."""
    lease: Seconds = Field(default=20, ge=1)
    """How long a lost runner's tasks wait before they go on elsewhere."""
    step_timeout: Seconds = 300
    """How long a tool, or the code between steps, may run before its runner is restarted."""
    region: Name | None = None
    """Where runners stand, for reports of hops. TIERLINE_REGION overrides it."""


class Limits(Strict):
    queued_tasks: int = Field(default=1_000_000, ge=1)
    """With this many waiting for a runner, the API asks submitters to wait."""
    steps_per_task: int = Field(default=20_000, ge=1)
    requests_per_second: float = Field(default=1000, ge=0.01, le=10**9)
    """For each key or dashboard session, in each API process."""


class Config(Strict):
    workflows: Names = []
    """Modules to import, from the config's folder. A project that only takes in traces has none."""
    policy: str = "policy.yaml"
    """The policy's file, or the name of a shipped one."""
    timezone: str = "UTC"
    """Of days and months in reports and budgets, as the tz database names it."""
    tiers: Mapping[Identifier, Tier] = {}
    """Read by `ConfigFile`, in `tierline.engines.registry`, which knows each engine's keys."""
    machines: dict[Identifier, Machine] = {}
    baseline_tier: Name | None = None
    """What savings are estimated against; by default `frontier`, if it is priced by the token."""
    residency: dict[Name, list[Name]] = {}
    """For each data class, the regions that may see it."""
    default_data_class: Name | None = None
    """The class of a workflow that names none."""
    tenants: dict[Name, Tenant] = {}
    """The tiers that each tenant may use. `*` stands for every tenant that is not listed."""
    redactions: list[Redaction] = []
    budgets: list[Budget] = []
    webhooks: dict[Identifier, Webhook] = {}
    human_usd_per_hour: HumanRates | None = None
    """The price of people's time. Without it, their minutes are unpriced."""
    learning: Learning = Learning()
    evals: dict[Identifier, EvalSet] = {}
    retention: Retention = Retention()
    traces: Traces = Traces()
    runner: RunnerSettings = RunnerSettings()
    limits: Limits = Limits()

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"'{name}' is unknown; use a name such as Europe/Berlin") from None
        return name

    @model_validator(mode="after")
    def _has_tiers_for_its_workflows(self) -> Self:
        if self.workflows and not self.tiers:
            raise ValueError("`tiers` is missing; add one for the workflows to call")
        return self

    @model_validator(mode="after")
    def _tell_tiers_their_prices(self) -> Self:
        for tier in self.tiers.values():
            tier._zone = ZoneInfo(self.timezone)
            if tier.machine in self.machines:
                tier._machines_price = self.machines[tier.machine].price
        return self

    @property
    def worker_tiers(self) -> dict[str, WorkerTier]:
        return {name: tier for name, tier in self.tiers.items() if isinstance(tier, WorkerTier)}

    @property
    def remote_tiers(self) -> dict[str, RemoteTier]:
        return {name: tier for name, tier in self.tiers.items() if isinstance(tier, RemoteTier)}

    @property
    def baseline(self) -> str | None:
        has_default = "frontier" in self.tiers and not self.tiers["frontier"].is_hardware
        return self.baseline_tier or ("frontier" if has_default else None)

    def all_machines(self) -> dict[str, Machine]:
        """A tier with a price by time is a machine of its own."""
        return self.machines | {
            name: Machine(
                price=tier.price, instances=0 if tier.is_billed_by_worker else tier.instances
            )
            for name, tier in self.tiers.items()
            if tier.price and tier.is_hardware
        }

    def machine_of(self, tier_name: str) -> str | None:
        tier = self.tiers[tier_name]
        return tier.machine or (tier_name if tier.is_hardware else None)

    def human_charge(
        self, minutes: Decimal | None, at: datetime | None = None
    ) -> tuple[Decimal | None, dict[str, Decimal | None]]:
        """The cost, None if it is unknown, and the price to store with it."""
        day = (at or datetime.now(UTC)).astimezone(ZoneInfo(self.timezone)).date()
        rates = self.human_usd_per_hour
        rate = in_force(rates, day).usd_per_hour if rates else None
        cost_usd = None if minutes is None or rate is None else round(minutes * rate / 60, 12)
        return cost_usd, {"usd_per_hour": rate, "minutes": minutes}

    def data_classes(self, submitted: str | None, declared: str | None) -> list[str]:
        """The submitter's class, then the workflow's. Data may go only where both allow."""
        names = (submitted, declared or self.default_data_class)
        return list(dict.fromkeys(name for name in names if name))

    def region_bar(self, data_classes: Sequence[str], region: str | None) -> str | None:
        """Why data of these classes may not go to `region`, or None if it may."""
        # A class that has left the config since submission allows nothing.
        if all(region in self.residency.get(name, ()) for name in data_classes):
            return None
        names = " and ".join(data_classes)
        return f"{names} data may not go to region {region or '(none is set)'}"

    def tier_bar(self, name: str, tenant: str, data_classes: Sequence[str]) -> str | None:
        """Why residency or tenant access keeps a task from this tier, or None."""
        access = self.tenants.get(tenant) or self.tenants.get("*")
        if access and name not in access.tiers:
            return f"tenant {tenant} may not use it"
        return self.region_bar(data_classes, self.tiers[name].region)

    def allows_redaction(self, workflow: str, of: str, to: str) -> bool:
        return of == to or any(
            (rule.of, rule.to) == (of, to) and workflow in (rule.workflows or [workflow])
            for rule in self.redactions
        )
