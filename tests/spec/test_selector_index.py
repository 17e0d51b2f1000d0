"""Whatever is found through an index is what trying each rule on each object would find."""

import random
from types import SimpleNamespace

import msgspec
import pytest

from flotil.engine.ownership import rule_matching
from flotil.engine.ownership.object_policy import policy_by_rule, selects_live
from flotil.engine.render.overrides import apply_overrides
from flotil.engine.request import Verb
from flotil.errors import InputError
from flotil.manifests import Manifest, ObjectRef, Origin
from flotil.manifests.patches import merge_patch
from flotil.manifests.paths import locate, paths_to_try
from flotil.spec import Handling, ObjectRule, ObjectSelector, handling_of, selects
from flotil.spec.fleet import Override
from flotil.spec.selector_index import SelectorIndex, positions

ORIGIN = Origin("a.yaml", 1)
KINDS = [("v1", "ConfigMap"), ("v1", "Pod"), ("batch/v1", "Job"), ("a.dev/v1", "Job")]
TERMS = ["{}", "!{}", "{}=1", "{}==x", "{}=", "{}!=1", "{} in (1,1,3)", "{} notin (x,)"]
TERMS += ["{}>1", "{}<3"]


def some_labels(rng):
    return {key: rng.choice(["", "1", "3", "x"]) for key in rng.sample("abc", rng.randrange(4))}


def some_object(rng):
    version, kind = rng.choice(KINDS)
    meta = {"name": rng.choice("pqr"), "namespace": rng.choice("mn"), "labels": some_labels(rng)}
    return {"apiVersion": version, "kind": kind, "metadata": meta}


def some_target(rng):
    terms = [rng.choice(TERMS).format(rng.choice("abc")) for _ in range(rng.randint(1, 3))]
    fields = {
        "group": rng.choice(["", "batch"]),
        "kind": rng.choice(KINDS)[1],
        "namespace": rng.choice("mn"),
        "name": rng.choice("pqr"),
        "label_selector": ",".join(terms),
    }
    chosen = rng.sample([*fields, "label_selector"], rng.randint(1, 2))
    return ObjectSelector(**{key: fields[key] for key in chosen})


def some_rule(rng):
    return ObjectRule(
        target=some_target(rng) if rng.random() < 0.9 else None,
        policy=rng.choice([None, None, "keep", "manage", "ignore"]),
        wait=rng.choice([None, True, False]),
        retain_terminating=rng.choice([None, None, True]),
        ignore_paths=rng.choice([None, tuple(rng.choices([".a", ".b", ".c"], k=rng.randrange(3)))]),
        optional=rng.random() < 0.1,
    )


def test_rules_match_and_combine_in_their_order():
    for rng in map(random.Random, range(100)):
        rules = tuple(some_rule(rng) for _ in range(rng.randrange(20)))
        index = SelectorIndex(rule.target for rule in rules)
        for body in (some_object(rng) for _ in range(8)):
            found = [at for at, rule in enumerate(rules) if selects(rule.target, body)]
            assert list(positions(index.matching(body))) == found
            fields = {}
            if rng.random() < 0.5:
                body["metadata"]["annotations"] = {"flotil.dev/ignore-paths": ".b"}
                fields["ignore_paths"] = (".b",)
            for rule in (rules[at] for at in found):
                new = {
                    k: v for k in Handling.__struct_fields__ if (v := getattr(rule, k)) is not None
                }
                if "ignore_paths" in new:
                    paths = fields.get("ignore_paths", ()) + rule.ignore_paths
                    new["ignore_paths"] = tuple(dict.fromkeys(paths))
                fields |= new
            assert handling_of(body, ORIGIN, rules) == Handling(**fields)
            policy = policy_by_rule(ObjectRef.of(body), body["metadata"], rules)
            assert policy == fields.get("policy")


def patched_one_by_one(bodies, overrides):
    for index, override in enumerate(overrides):
        if not any(selects(override.target, body) for body in bodies):
            return f"spec.overrides[{index}]: its target matches no object"
        bodies = [
            merge_patch(b, override.patch) if selects(override.target, b) else b for b in bodies
        ]
    return bodies


def test_an_override_sees_the_labels_that_earlier_ones_left():
    outcomes = set()
    for rng in map(random.Random, range(100)):
        bodies, overrides = [some_object(rng) for _ in range(10)], []
        for number in range(6):
            labels = {rng.choice("abc"): None} | some_labels(rng)
            patch = {"metadata": {"labels": labels}, "last": number, f"by{number}": True}
            overrides.append(Override(target=some_target(rng), patch=patch))
        manifests = [Manifest(body, ORIGIN) for body in bodies]
        try:
            found = [m.body for m in apply_overrides(manifests, list(enumerate(overrides)), "m")]
        except InputError as error:
            found = error.message
        assert found == patched_one_by_one(bodies, overrides)
        outcomes.add(type(found))
    assert outcomes == {str, list}


def is_unmatched(rule, removes, bodies, observed, withheld, entries, ignored):
    def selects_any(selector, refs):
        return any(selects_live(selector, ref, observed.get(ref, {})) for ref in refs)

    protects, target = rule.policy in ("keep", "ignore"), rule.target
    if rule.optional or target is None or (removes and not protects):
        return False
    if rule.retain_terminating:
        bodies = [body for body in bodies if (body["apiVersion"], body["kind"]) in KINDS[1:3]]
    unlabelled = msgspec.structs.replace(target, label_selector=None)
    return not (
        any(selects(target, body) for body in bodies)
        or selects_any(target, withheld)
        or (protects and selects_any(target, entries))
        or (removes and rule.policy == "ignore" and selects_any(unlabelled, ignored))
    )


async def test_the_first_guard_that_matches_nothing_is_refused(monkeypatch):
    async def exists(*_):
        return False

    monkeypatch.setattr(rule_matching, "_exists", exists)
    refused = 0
    for rng in map(random.Random, range(300)):
        rules = tuple(msgspec.structs.replace(some_rule(rng), wait=True) for _ in range(3))
        bodies, *others = ([some_object(rng) for _ in range(2)] for _ in range(4))
        withheld, entries, ignored = ([ObjectRef.of(body) for body in each] for each in others)
        observed = {ObjectRef.of(body): body["metadata"] for body in others[1]}
        verb = rng.choice([Verb.APPLY, Verb.DESTROY])
        run = SimpleNamespace(verb=verb, spec=SimpleNamespace(objects=rules), bundle_id="a")
        snapshot = SimpleNamespace(entries=entries, inventory=SimpleNamespace(ignored=ignored))
        declared = [SimpleNamespace(ref=ObjectRef.of(body), body=body) for body in bodies]
        check = rule_matching.check_rules_match(run, snapshot, declared, [], observed, withheld)
        state = verb.removes, bodies, observed, withheld, entries, ignored
        if unmatched := [at for at, rule in enumerate(rules) if is_unmatched(rule, *state)]:
            refused += 1
            with pytest.raises(InputError, match=rf"objects\[{unmatched[0]}\] .* matches no"):
                await check
        else:
            await check
    assert 30 < refused < 270


def some_value(rng, depth):
    if not depth:
        return 1
    if rng.random() < 0.2:
        return [some_value(rng, depth - 1) for _ in range(2)]
    return {key: some_value(rng, depth - 1) for key in rng.sample(["a", "b", "0", "a.b"], 2)}


def some_path(rng):
    if rng.random() < 0.3:
        return "".join(rng.choices(["/a", "/b", "/0", "/01", "/a.b"], k=rng.randint(1, 3)))
    steps = [".a", ".b", ".0", "[0]", "[*]", "..a", "['a.b']", "['a']", "['a','b']", "[?(@.a)]"]
    return "".join(rng.choices(steps, k=rng.randint(1, 3)))


def test_only_paths_that_find_nothing_are_left_out():
    left_out = 0
    for rng in map(random.Random, range(100)):
        obj, paths = {"a": some_value(rng, 3)}, tuple(some_path(rng) for _ in range(20))
        tried = paths_to_try(obj, paths)
        assert [p for p in tried if locate(obj, p)] == [p for p in paths if locate(obj, p)]
        left_out += len(paths) - len(tried)
    assert left_out > 500
