"""Run `kustomize build`, and report its errors without what they quote."""

import re
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from flotil.errors import InputError
from flotil.sources import programs
from flotil.sources.kustomize.scanner import no_charts
from flotil.sources.session import SourceContext
from flotil.util.slots import slot

# Kustomize's errors can quote a patch, a literal or an object, and any of those may be secret.
_QUOTATIONS = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in (
        (r"(?m)^# Warning: [^\n]*\n", ""),
        (r" with config: `.*`(?=:)", ""),
        (r"literal sources \[.*?(illegally repeats the key \S+|\Z)", r"check the literals \1"),
        (r"line \[[\d ]*\] has invalid utf8.*", "a line is not UTF-8 text"),
        (r'"[^\n]*" is not a valid key name', "a line has no valid key name"),
        (
            r"(node contents|\[patch:|in object|in yaml|value of|with value|for value)\W.*",
            r"\1 ...",
        ),
        (r"unknown anchor '[^\n]*' referenced", "a value starts with * and has no quotes"),
        (r"cannot unmarshal (\S+) `.*", r"cannot unmarshal \1 ..."),
        (r"""(?:map\[|\{\\?"|evalsymlink failure on '[^'\n]*(?:\n|: )).*""", "..."),
        (r"(?<=://)[^/\s]*@", ""),
        (r"(://[^\s?]*)\?[^\s']*", r"\1"),
    )
]


async def run_kustomize(
    folder: Path, name: str, context: SourceContext, *, enable_helm: bool = False
) -> programs.ProgramResult:
    env = context.environment()
    has = partial(shutil.which, path=env.get("PATH"))
    use_kubectl = not has("kustomize") and has("kubectl")
    command = ["kubectl", "kustomize"] if use_kubectl else ["kustomize", "build"]
    command[0] = programs.find(command[0], env, name)
    command += ["--enable-helm"] if enable_helm else []
    if not context.access.local:
        env = {
            **env,
            "PATH": str(context.workspace.scratch()),
        }  # Kustomize then has no git to fetch with.
    # An absolute path cannot be mistaken for a flag or for a repository.
    async with slot("render", context.tenant, programs.AT_ONCE):
        return await programs.run([*command, str(folder.absolute())], name=name, env=env)


def build_error(name: str, stderr: str, secrets: Iterable[str] = ()) -> InputError:
    if "--enable-helm" in stderr:
        return no_charts(name)
    for pattern, replacement in _QUOTATIONS:
        stderr = pattern.sub(replacement, stderr)
    text = (
        programs.summarize_stderr(stderr, secrets).removeprefix("Error: ").removeprefix("error: ")
    )
    remedy = "For the part that may quote a Secret, run `kustomize build`." if "..." in text else ""
    return InputError(f"{name}: kustomize cannot build it: {text}", remedy=remedy)
