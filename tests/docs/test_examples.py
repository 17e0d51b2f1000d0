"""The examples in today's manual, and in the last release's, work with this code."""

import ast
import json
import re
import shlex
import subprocess
import sys
import textwrap

import pytest
import typer
import yaml

import flotil
from flotil.cli.app import app
from flotil.spec.clusterdef import read_clusterdef_file
from flotil.spec.fleet import read_fleet_file
from flotil.spec.pivot import read_recipe
from flotil.spec.project import read_project_file
from tests.support import objects
from tests.support.release import ROOT, extract_release


@pytest.fixture(scope="module", params=["today", "release"])
def examples(request, tmp_path_factory):
    """Gives the code blocks of one language."""
    root = ROOT
    if request.param == "release":
        root = extract_release(tmp_path_factory.mktemp("release"), "README.md", "docs")
    text = "".join(p.read_text("utf-8") for p in [root / "README.md", *root.glob("docs/**/*.md")])
    return lambda language: re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


@pytest.mark.long
def test_every_command_has_flags_that_exist(examples):
    script = "".join(examples("sh")).replace("\\\n", "")
    lines = re.findall(r"""(?m)(?:^|\| |\$\()flotil ((?:"[^"\n]*"|[^#|>)\n])*)""", script)
    assert len(lines) > 30
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line.removesuffix(" 2"))
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_parser(typer.Context(command)).parse_args(words)


def test_every_file_is_read(examples, tmp_path, request):
    def read_bundle(data, name):
        (tmp_path / name).write_bytes(data)
        return flotil.Bundle.from_file(tmp_path / name)

    readers = {
        "Bundle": read_bundle,
        "Fleet": read_fleet_file,
        "Project": read_project_file,
        "ClusterDef": read_clusterdef_file,
        "PivotRecipe": lambda data, name: read_recipe(data, name, {}, BUILT_IN),
    }
    kinds = set()
    for text in examples("yaml"):
        if found := re.match(r"apiVersion: flotil.*\nkind: (\w+)", text):
            kinds.add(found[1])
            assert readers[found[1]](text.encode(), "example.yaml")
    is_release = request.node.callspec.params["examples"] == "release"
    assert readers.keys() - kinds == ({"Project"} if is_release else set())


BUILT_IN = {"CLUSTER_NAME": "paris", "NAMESPACE": "prod"}


@pytest.mark.long
def test_every_program_calls_the_api_as_it_is(examples, tmp_path):
    """mypy checks the names and arguments, also in programs that need Cluster API to run."""
    for number, text in enumerate(examples("python")):
        head = "import flotil\nbundle: flotil.Bundle\nasync def example():\n"
        (tmp_path / f"example{number}.py").write_text(head + textwrap.indent(text, "    "))
    command = [sys.executable, "-m", "mypy", "--config-file=", "--check-untyped-defs"]
    command += ["--follow-imports=silent", f"--cache-dir={tmp_path.parent / 'mypy'}", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.long
def test_the_programs_that_apply_a_bundle_run(examples, flotil_sandbox, flotil_namespace, tmp_path):
    config = yaml.safe_load(flotil_sandbox.kubeconfig.read_text())
    context = config["contexts"][0]["context"] | {"namespace": flotil_namespace}
    config["contexts"] = [{"name": name, "context": context} for name in ("prod", "dev")]
    head = {"apiVersion": "flotil.dev/v1alpha1", "metadata": {"name": "site"}}
    files = {
        "kubeconfig": config | {"current-context": "prod"},
        "deploy/settings.yaml": objects.config_map("settings"),
        "site.yaml": objects.config_map("site"),
        "bundle.yaml": head | {"kind": "Bundle", "spec": {"sources": [{"path": "site.yaml"}]}},
        "fleet.yaml": head | {"kind": "Fleet", "spec": {"clusters": [{"name": "prod"}]}},
    }
    (tmp_path / "deploy").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    programs = [text for text in examples("python") if "flotil.Bundle." in text]
    assert len(programs) >= 3
    for text in programs:
        command = [sys.executable, "-c", _RUN, text]
        env = {"KUBECONFIG": str(tmp_path / "kubeconfig")}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert re.search("created|unchanged|Ready", done.stdout), done.stdout


# A program may await at its top level, or only define a coroutine for its reader to call.
_RUN = f"""
import asyncio, inspect, sys
text, names = sys.argv[1], {{}}
awaited = eval(compile(text, "example", "exec", {ast.PyCF_ALLOW_TOP_LEVEL_AWAIT}), names)
if not awaited and "asyncio.run" not in text:
    [awaited] = [each() for each in names.values() if inspect.iscoroutinefunction(each)]
if awaited:
    asyncio.run(awaited)
"""
