"""Reads the names of model steps from the workflows' source, without running it."""

import ast
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

from tierline.project.project import Project
from tierline_policies.lint.usage import KnownStep, Usage

_MODEL_STEPS = ("ask", "agent", "openai_client", "async_openai_client")
_FUNCTIONS = (ast.Lambda, ast.Name, ast.Attribute, ast.Call)


def written_steps(project: Project) -> Usage:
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
