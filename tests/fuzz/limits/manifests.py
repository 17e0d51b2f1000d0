"""Cases for manifest files, and for what variables, patches and paths make of them."""

import sys
from pathlib import Path

from tests.fuzz.limits.builders import OBJECT, bundle, cli, render
from tests.fuzz.limits.memory_cap import MIB, case

_NO_MEMORY = "too large for the memory"
_OVER_QUOTA = "with this, the input needs more than the limit of 768 MiB"
_DEPLOYMENT = """\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels:
      app: web
  template:
    metadata:
      labels:
        app: web
    spec:
      containers:
      - name: web
        image: example.com/web:1.0
---
"""


def _aliases(levels):
    rows = [f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 10}]\n" for n in range(levels)]
    return f"{OBJECT}k0: &k0 {'x' * 1000}\n{''.join(rows)}"


def _substitute(text, **variables):
    from flotil.manifests.variables import Substitution

    Substitution(variables).in_values(text, "a")


def _doubling(count):
    copies = [{"op": "copy", "from": "/data", "path": f"/data/{n}"} for n in range(count)]
    return {"target": {"kind": "ConfigMap"}, "patch": copies}


@case("limit of 256 MiB")
def file_size():
    with Path("a.yaml").open("wb") as file:
        file.truncate(256 * MIB + 1)
    cli("render", "-f", "a.yaml")


@case("limit of 256 MiB", costly=True)
def stream_size():
    sys.stdin = Path("/dev/zero").open()  # noqa: SIM115
    cli("render", "-f", "-")


def _write_deployments(name, megabytes):
    with Path(name).open("w") as file:
        file.writelines([_DEPLOYMENT * (1_000_000 // len(_DEPLOYMENT))] * megabytes)


@case(f"a.yaml: {_OVER_QUOTA}", costly=True)
def file_of_deployments():
    _write_deployments("a.yaml", 200)
    cli("render", "-f", "a.yaml")


@case(f".yaml: {_OVER_QUOTA}", costly=True, mebibytes=512)
def folder_of_deployments():
    """The cap leaves no room to parse the files that are within the limit."""
    for number in range(50):
        _write_deployments(f"{number}.yaml", 1)
    cli("render", "-f", ".")


@case(None, costly=True, mebibytes=1024)
def many_small_objects():
    render("".join(_DEPLOYMENT.replace("web", f"web{number}") for number in range(50_000)))


@case(f"a.yaml: {_NO_MEMORY}", costly=True, mebibytes=256)
def yaml_memory():
    render(f"{OBJECT}a: [{'{},' * 2 * MIB}]")


@case(f"a.yaml: {_OVER_QUOTA}", costly=True)
def json_memory():
    render(f'{{"a": [{"{}," * 85 * MIB}1]}}')


@case(f"1.yaml: {_OVER_QUOTA}", costly=True)
def memory_of_many_files():
    for number in range(10):
        with Path(f"{number}.yaml").open("wb") as file:
            file.truncate(255 * MIB)
    cli("render", "-f", ".")


@case(f"YAML to be written: {_NO_MEMORY}", costly=True, mebibytes=512)
def memory_of_indents():
    render(f"{OBJECT}a: {'{a: ' * 198}[{'1,' * MIB}]{'}' * 198}")


@case(None, costly=True)
def text_of_nearly_the_largest_size():
    import asyncio

    from tests.fuzz.limits.builders import load

    with Path("a.yaml").open("w") as file:
        file.writelines(f"{OBJECT}data: {{a: {'x' * MIB}}}\n---\n" for _ in range(255))
    assert len(asyncio.run(load(path="a.yaml"))) == 255


@case("more than 200 deep")
def yaml_depth():
    render(f"{OBJECT}a: {'[' * 200}{']' * 200}")


@case("more than 200 deep", costly=True)
def json_depth():
    render('{"a":' * 1_000_000)


@case("aliases expand to more than the limit of 16 MiB")
def aliases():
    render(_aliases(30))


@case("aliases of all the files")
def aliases_of_many_files():
    for number in range(300):
        Path(f"{number}.yaml").write_text(_aliases(4).replace("name: a", f"name: a{number}"))
    cli("render", "-f", ".")


@case("more than 32 deep")
def nested_defaults():
    _substitute("${A:=" * 33 + "}" * 33)


@case("limit of 64 MiB")
def variable_growth():
    bundle(OBJECT + "a: " + "${A}" * 1025, vars={"A": "x" * 65536}, substitute="text")


@case("limit of 64 MiB")
def variable_replacing():
    _substitute("${A//x/${A//x/${A}}}", A="x" * 5000)


@case("limit of 64 MiB")
def long_glob():
    _substitute("${A##" + "*x" * 5000 + "y}", A="x" * 5000)


@case("limit of 64 MiB")
def copies_of_long_text():
    bundle(f"{OBJECT}data: {{a: {'x' * MIB}}}", overrides=[_doubling(17)])


@case("limit of 64 MiB")
def copies_in_many_objects():
    text = f"{OBJECT}data: {{a: {'x' * 1024}}}\n---\n"
    many = "".join(text.replace("name: a", f"name: a{number}") for number in range(300))
    bundle(many, overrides=[_doubling(14)])


@case("limit of 64 MiB", costly=True)
def moves():
    there, back = ({"op": "move", "from": a, "path": b} for a, b in (("/a", "/b"), ("/b", "/a")))
    patch = {"target": {"kind": "ConfigMap"}, "patch": [there, back] * 5000}
    bundle(f"{OBJECT}a: [{'1,' * 100_000}]", overrides=[patch])


@case(None)
def repeated_descent():
    from flotil.manifests.paths import locate

    tree = [0] * 2000
    for _ in range(150):
        tree = {"a": tree}
    assert len(locate(tree, "..*" * 20)) == 2000 + 131
