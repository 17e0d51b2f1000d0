"""Copy the example project, and find the programs and settings that it needs."""

import os
import shutil
from pathlib import Path

from flotil.errors import InputError
from flotil.sandbox import Sandbox, find_binaries, find_program

EXAMPLE = Path(__file__).with_name("example")
CLUSTERS = ("staging", "production")
KEY_FILE = "throwaway.agekey"


def find_programs() -> list[Path]:
    """Return kubectl, helm and sops, which the first call downloads."""
    if not shutil.which("git"):
        raise InputError("the demo needs Git, which is not on PATH", remedy="Install Git.")
    return [
        find_binaries(progress=True).kubectl,
        find_program("kubernetes-helm", "helm"),
        find_program("go-sops", "sops"),
    ]


def check_absent(folder: Path) -> None:
    if os.path.lexists(folder):
        raise InputError(f"{folder} exists already", remedy="Name a new folder for the example.")


def copy_files(source: Path, folder: Path) -> None:
    # shutil.copytree would keep a read-only installation's modes.
    try:
        for file in filter(Path.is_file, source.rglob("*")):
            copy = folder / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    except OSError as error:
        raise InputError(
            f"cannot copy the example to {folder}: {error.strerror}",
            remedy="Name a folder that you may write to.",
        ) from error


def environment(sandbox: Sandbox, folder: Path, programs: list[Path]) -> dict[str, str]:
    """Return the variables with which commands in the copy use the sandbox and its programs."""
    folders = dict.fromkeys(str(program.parent) for program in programs)
    return {
        "KUBECONFIG": str(sandbox.kubeconfig),
        "SOPS_AGE_KEY_FILE": str(folder.absolute() / KEY_FILE),
        "PATH": os.pathsep.join([*folders, os.environ.get("PATH", os.defpath)]),
    }
