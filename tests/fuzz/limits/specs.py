"""Cases for flotil's own files: Bundles, ClusterDefs and recipes, and CEL rules."""

import json
from pathlib import Path

from flotil.errors import FlotilError
from tests.fuzz.limits.builders import OBJECT, bundle, cli
from tests.fuzz.limits.memory_cap import MIB, case


def _file(kind, **spec):
    head = {"apiVersion": "flotil.dev/v1alpha1", "kind": kind, "metadata": {"name": "a"}}
    return json.dumps({**head, "spec": spec}).encode()


def _brokers(count, **fields):
    from flotil.spec.clusterdef import read_clusterdef_file

    request = {"url": "https://a.invalid"}
    brokers = [{"name": f"b{number}", "request": request, **fields} for number in range(count)]
    read_clusterdef_file(_file("ClusterDef", sources=[{"path": "a"}], brokers=brokers), "a")


def _recipe(steps=(), parameters=(), **given):
    from flotil.spec.pivot import read_recipe

    steps = [*steps, {"name": "move", "move": {}}]
    read_recipe(_file("PivotRecipe", parameters=parameters, steps=steps), "a", given, {})


def _judge(expression):
    from flotil.readiness.cel import assess_with_cel, check_expression

    check_expression(expression, "a", secret=False)
    raise FlotilError(assess_with_cel({}, {"current": expression}, secret=False).message)


@case("not a valid path")
def path_length():
    bundle(objects=[{"ignorePaths": [".a" * 500 + "a"]}])


def _objects(count):
    names = (f"name: a{number}, labels: {{app: a{number}}}" for number in range(count))
    return "---\n".join(OBJECT.replace("name: a", name) for name in names)


def _targets(count):
    return [{"labelSelector": f"app=a{n}"} if n % 2 else {"name": f"a{n}"} for n in range(count)]


@case(None)
def rules_for_every_object():
    bundle(_objects(2000), objects=[{"ignorePaths": [f".data.k{n}"]} for n in range(1000)])


@case(None, costly=True)
def rules_and_overrides_by_target():
    """Trying each of these on each object would take minutes."""
    rules = [{"target": each, "ignorePaths": [".data"]} for each in _targets(10_000)]
    overrides = [{"target": each, "patch": {"data": {"a": "b"}}} for each in _targets(10_000)]
    bundle(_objects(20_000), objects=rules, overrides=overrides)


@case("not an http or https URL")
def spaces_in_url():
    bundle(sources=[{"url": f"https://{' ' * 300_000}\x01"}])


@case(None)
def colons_in_url():
    from flotil.sources.inputs import UrlSource

    assert UrlSource(f"https://{':' * 300_000}]/@").name


def _said(function, argument):
    try:
        function(argument)
    except FlotilError as error:
        return error.message + error.remedy
    return ""


@case(None, costly=True)
def long_text_in_every_field():
    """A pattern that backtracks would take hours over one of these."""
    import random

    from flotil.spec import BundleSpec, spec_from_mapping
    from flotil.spec.type_info import info_of
    from tests.fuzz.inputs import places, typed

    seen = set()
    for seed in range(1500):
        spec = typed(random.Random(seed), info_of(BundleSpec))
        try:
            spec_from_mapping(spec)
        except FlotilError:
            continue
        for parent, key in places(spec):
            if isinstance(text := parent[key], str) and (key, text[:4]) not in seen:
                seen.add((key, text[:4]))
                for piece in ("a", "1", " ", "a.", "a-", "a/", ":", "@"):
                    parent[key] = f"{text[:20]}{piece * 30_000}\x01!"
                    assert len(_said(spec_from_mapping, spec)) < 2000, key
                parent[key] = text
    assert len(seen) > 50


@case("b.json: with this, the input needs more than the limit", costly=True, mebibytes=512)
def bundle_memory():
    Path("b.json").write_text(f'{{"a": [{"{}," * 10 * MIB}1]}}')
    cli("render", "--bundle", "b.json")


@case("limit of 10 items")
def broker_count():
    _brokers(11)


@case("up to 5m")
def broker_timeout():
    _brokers(1, timeout="5m1s")


@case("Use one of", costly=True)
def recipe_parameters():
    _recipe(parameters=[{"name": f"{'AB' * 200}{n}"} for n in range(2500)], **{"BBA" * MIB: "a"})


@case(None, costly=True)
def recipe_steps():
    delete = {"at": "source", "objects": [{"kind": "A", "name": "a"}]}
    restore = {"at": "source", "step": "a"}
    restores = [{"name": f"r{number}", "restore": restore} for number in range(20_000)]
    _recipe([{"name": "a", "delete": delete}, *restores])


@case("codepoint limit 100000")
def cel_length():
    _judge("true" + " " * 99_997)


@case("limit of 256 MiB of memory", costly=True)
def cel_memory():
    import asyncio
    from functools import partial

    from flotil.readiness.cel import LIMITS, assess_with_cel
    from flotil.util import workers

    rule = "['aaaaaaaaaa']" + ".map(x, x + x + x + x + x + x)" * 12 + "[0].contains('b')"
    assess = partial(assess_with_cel, {}, {"current": rule}, secret=False)
    asyncio.run(workers.call(assess, LIMITS, ""))
