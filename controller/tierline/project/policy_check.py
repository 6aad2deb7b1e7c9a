"""Checks a policy against a project, and says where each finding stands."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from tierline.config.tier import Tier
from tierline.db.database import Database
from tierline.project.project import PolicyFile, Project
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
_MODEL_STEPS = ("ask", "agent", "openai_client", "async_openai_client")
_FUNCTIONS = (ast.Lambda, ast.Name, ast.Attribute, ast.Call)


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
        _written_steps(project),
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


def _written_steps(project: Project) -> Usage:
    """The model steps in the workflows' source, which is read and not run."""
    steps, kinds, other_texts, computes_names = set(), set(), set(), False
    for owner, tree in _pieces(project):
        for call in ast.walk(tree):
            if not (isinstance(call, ast.Call) and getattr(call.func, "attr", "") in _MODEL_STEPS):
                continue
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            name, kind = _text(call.args[0] if call.args else given.get("step")), given.get("kind")
            computes_names |= name is None or (kind is not None and _text(kind) is None)
            kinds |= {_text(kind) or "generate"}
            if name is not None:
                steps.add(KnownStep(name, owner, isinstance(given.get("check"), _FUNCTIONS)))
        other_texts |= {text for node in ast.walk(tree) if (text := _text(node))}
    return Usage(
        steps,
        computes_names=computes_names,
        other_texts=other_texts if computes_names else (),
        kinds=kinds,
    )


def _pieces(project: Project) -> Iterator[tuple[str | None, ast.AST]]:
    """Each top-level statement of the project's modules, with the workflow that it defines."""
    owners: dict[tuple[Path, str], str] = {}
    for name, versions in project.catalog.versions().items():
        for version in versions:
            code = inspect.unwrap(project.catalog.exact(name, version).function).__code__
            owners[Path(code.co_filename), code.co_name] = name
    loaded = (vars(module).get("__file__") for module in [*sys.modules.values()] if module)
    paths = {path for path, _ in owners} | {
        path
        for path in map(Path, filter(None, loaded))
        if path.is_relative_to(project.folder) and "site-packages" not in path.parts
    }
    sources = [path for path in sorted(paths) if path.suffix == ".py" and path.is_file()]
    trees = {path: ast.parse(path.read_bytes()) for path in sources}
    # A workflow that another one calls has its steps run under the caller's name.
    called = {
        getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        for tree in trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    }
    for path, tree in trees.items():
        for statement in tree.body:
            function = getattr(statement, "name", "")
            yield None if function in called else owners.get((path, function)), statement


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
