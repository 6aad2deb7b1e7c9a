"""Checks a policy against a project, and says where each finding stands."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from tierline.config.tier import Tier
from tierline.db.database import Database
from tierline.project.project import PolicyFile, Project
from tierline.project.written_steps import written_steps
from tierline.steps.model_facts import misfit
from tierline_policies.lint.analysis import analyse
from tierline_policies.lint.findings import Kind
from tierline_policies.lint.guards import unguarded_routes
from tierline_policies.lint.space import Value
from tierline_policies.lint.spelling import misspelt_names
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.lint.usage import KnownStep, Usage

# The running sums have every name, but not a step's facts, for which the latest tasks must do.
_SPENDERS = """
    SELECT DISTINCT workflow, step FROM tierline.spend_sums_now
    WHERE policy_version <> 'outside' AND tier IS NOT NULL AND step IS NOT NULL
"""
_LATEST_STEPS = """
    SELECT DISTINCT workflow, name AS step, facts ->> 'kind' AS kind,
           (facts ->> 'checked')::boolean AS is_checked
    FROM (SELECT id, workflow FROM tierline.tasks WHERE policy_version <> 'outside'
          ORDER BY submitted_at DESC LIMIT 5000) t,
         LATERAL (SELECT * FROM tierline.steps WHERE task_id = t.id AND kind = 'model' OFFSET 0) s
"""
_SUBMITTERS = "SELECT DISTINCT tenant, feature FROM tierline.task_sums_now"


@dataclass(frozen=True)
class Problem:
    kind: Kind
    where: str
    message: str
    example: dict[str, Value] | None
    is_note: bool

    @property
    def is_fault(self) -> bool:
        """Whether some step would fail, or miss its rule. The rest is for the author to weigh."""
        return not self.is_note and self.kind not in ("unguarded", "unused_name")

    def __str__(self) -> str:
        return f"{self.where}: {'note: ' * self.is_note}{self.message}"


def check_policy(
    project: Project, source: PolicyFile, with_history: Callable[[Usage], Usage] = lambda u: u
) -> list[Problem]:
    """`with_history` adds the names that stored tasks have used."""
    policy, around, usage = source.policy, surroundings(project), with_history(_usage(project))
    return [
        Problem(f.kind, source.file.where(f.location), f.message, f.example, f.is_note)
        for f in (
            *analyse(policy, around),
            *misspelt_names(policy, usage),
            *unguarded_routes(policy, around, usage),
        )
    ]


def surroundings(project: Project) -> Surroundings:
    config = project.config
    tiers = config.tiers.items()
    return Surroundings(
        tier_instances={name: tier.instances for name, tier in tiers},
        workflows={w.name: w.data_class or config.default_data_class for w in project.catalog},
        data_class_bars={
            data_class: {
                name: bar
                for name, tier in tiers
                if (bar := config.region_bar([data_class], tier.region))
            }
            for data_class in config.residency
        },
        tenant_bars={
            tenant: {name: bar for name, _ in tiers if (bar := config.tier_bar(name, tenant, []))}
            for tenant in config.tenants
        },
        image_bars={name: bar for name, tier in tiers if (bar := misfit(tier, 0, True))},
        tier_ranks={name: _rank(tier) for name, tier in tiers},
        baseline=config.baseline,
        learned=[name for name, tier in tiers if tier.is_learned],
        hardware=[name for name, tier in tiers if tier.is_hardware],
    )


def _rank(tier: Tier) -> tuple[int, float]:
    """The CPU, then own servers, then APIs by their price."""
    if tier.is_hardware or tier.has_workers:
        return int(not tier.has_workers), 0
    now = datetime.now(UTC)
    price = tier.price_at(now) or tier.listing().price(now, 0, None)
    return 2, float(price.output_usd_per_mtok or 0)


def _usage(project: Project) -> Usage:
    config, caps = project.config, project.config.budgets
    return replace(
        written_steps(project),
        tenants={*config.tenants, *(cap.tenant for cap in caps if cap.tenant)} - {"*"},
        features={*project.catalog.versions(), *(cap.feature for cap in caps if cap.feature)},
    )


def with_stored_names(usage: Usage, database: Database) -> Usage:
    latest, submitters = database.rows(_LATEST_STEPS), database.rows(_SUBMITTERS)
    steps = {
        KnownStep(row["step"], row["workflow"], row.get("is_checked"))
        for row in latest + database.rows(_SPENDERS)
    }
    return replace(
        usage,
        steps=steps.union(usage.steps),
        has_run=bool(steps),
        kinds={*usage.kinds, *(row["kind"] for row in latest if row["kind"])},
        tenants={*usage.tenants, *(row["tenant"] for row in submitters)},
        features={*usage.features, *(row["feature"] for row in submitters)},
    )
