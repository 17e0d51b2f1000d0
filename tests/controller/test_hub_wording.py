"""A hub's status never tells its reader to pass a flag, since that reader edits spec fields.

No test can provoke every error, so the source is checked too. `HostedApp` also checks each status
that any test reads.
"""

import ast
from pathlib import Path

import pytest

import flotil
from flotil.controller.runtime.conditions import describe_error
from flotil.errors import FlotilError, RunOption, Suggestion
from tests.controller.world import run_flags_in, settings
from tests.support import objects
from tests.support.harness import unique

SOURCE = Path(flotil.__file__).parent
RUN_BY_A_HUB = (
    *("controller", "engine", "fleet/policy", "fleet/registry", "kube", "lifecycle"),
    *("manifests", "notify", "readiness", "sources", "spec", "util"),
)
# These are flags in plain strings that cannot reach a status, by module and with the reason.
EXEMPT = {
    # These are the arguments of the controller, of its installer and of other programs.
    "controller/install/__init__.py": "--crds-only --replicas",
    "controller/install/dashboard.py": "--shared --listen --allow-hub-identity",
    "controller/install/deployment.py": "--listen --namespace --webhook-listen",
    "controller/runtime/server.py": "--listen",
    "controller/settings.py": "--dashboard-url",
    "controller/webhooks/receiver.py": "--webhook-listen",
    "fleet/registry/argocd.py": "--output",
    "lifecycle/pivot/agents.py": "--namespace",
    "sources/helm/command.py": "--namespace --dry-run",
    # A controller passes none of these checks, which are for a command or the library.
    "engine/pipeline.py": "--take-over --deletion-policy --hub --fleet --context",
    "engine/prune/outgoing.py": "--only --take-over",
    "fleet/policy/preflight.py": "--skip-earlier-stages --no-wait",
    # These are a part of a whole command, and the description of a field.
    "engine/depends_on.py": "--name",
    "spec/bundle.py": "--var",
}


def modules():
    for folder in RUN_BY_A_HUB:
        for path in sorted((SOURCE / folder).rglob("*.py")):
            yield path.relative_to(SOURCE).as_posix(), ast.parse(path.read_text("utf-8"))


def plain_strings(node):
    """Yield each string that is neither a docstring nor the command line's side of a Suggestion."""
    match node:
        case ast.Constant(value=str()):
            yield node
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Call(func=ast.Name(id="Suggestion"), args=[_, *rest], keywords=keywords):
            for child in (*rest, *keywords):
                yield from plain_strings(child)
        case ast.Call(func=ast.Attribute(attr="suggest"), keywords=[ast.keyword(arg="hub") as hub]):
            yield from plain_strings(hub)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from plain_strings(child)


def test_no_plain_string_that_can_reach_a_status_names_a_flag():
    found = [
        f"{name}:{string.lineno}: {flag}"
        for name, tree in modules()
        for string in plain_strings(tree)
        for flag in run_flags_in(string.value)
        if flag not in EXEMPT.get(name, "").split()
    ]
    assert found == [], "Use RunOption or Suggestion from flotil.errors."


@pytest.mark.long
def test_an_error_that_wraps_another_passes_its_suggestions_on():
    """`error.remedy` is the command line's wording, which a hub would then show as it is."""
    found = [
        f"{name}:{node.lineno}"
        for name, tree in modules()
        for handler in ast.walk(tree)
        if isinstance(handler, ast.ExceptHandler) and catches_a_flotil_error(handler)
        for node in ast.walk(handler)
        if isinstance(node, ast.keyword) and ast.unparse(node.value) == f"{handler.name}.remedy"
    ]
    assert found == []


def catches_a_flotil_error(handler):
    def names(cls):
        return {cls.__name__}.union(*map(names, cls.__subclasses__()))

    caught = {node.id for node in ast.walk(handler.type or handler) if isinstance(node, ast.Name)}
    return not caught.isdisjoint(names(FlotilError))


def test_a_remedy_is_worded_for_its_reader():
    remedy = "Rename it.", RunOption.ADOPT.suggest("Or {use}."), Suggestion("Try --context.")
    error = FlotilError("it exists, and --quoted text is kept", remedy=remedy)
    assert error.remedy == "Rename it. Or pass --adopt. Try --context."
    assert describe_error(error) == f"{error.message}. Rename it. Or set spec.adopt."


async def test_a_status_names_the_field_that_would_help(world):
    await world.register("one", world.one)
    await world.one.create(settings("theirs"))
    elsewhere = objects.config_map("settings", unique(), version="1")
    async with world.controller():
        shop = await world.bundle("shop", settings("1"))
        blog = await world.bundle("blog", elsewhere, namespace=elsewhere["metadata"]["namespace"])
        await shop.until("Failed", saying="spec.adopt")
        await blog.until("Failed", saying="spec.createNamespace")
