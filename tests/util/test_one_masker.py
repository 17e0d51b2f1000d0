"""There is one masker, and it is called only where text leaves."""

import re
from pathlib import Path

import flotil

SOURCE = Path(flotil.__file__).parent
EXITS = {
    "controller/project/checks.py",  # the errors of a commit's renders
    "controller/target/undo.py",  # the names of the objects that a rollback changes
    "engine/context.py",  # errors that are raised
    "engine/history/describe.py",  # the records of a history
    "engine/inspection.py",  # live objects and their Events
    "engine/masking/plans.py",  # the changes of a plan
    "engine/planner.py",  # its errors and warnings
    "engine/releases.py",  # the errors of a trial plan
    "engine/render/secret_variables.py",  # a render's errors
    "engine/report.py",  # events and results
    "engine/status.py",  # status
    "lifecycle/clusterdef/model.py",  # the progress and errors of a ClusterDef
    "lifecycle/operation.py",  # those of a move or a pivot
    "lifecycle/plugin/generate.py",  # what Argo CD's plugin prints to standard error
    "sources/helm/errors.py",  # what Helm prints
    "sources/programs.py",  # what other programs print
}


def files_with(pattern):
    paths = (path for path in SOURCE.rglob("*.py") if path.parent != SOURCE / "util")
    return {str(path.relative_to(SOURCE)) for path in paths if re.search(pattern, path.read_text())}


def test_text_is_masked_only_where_it_leaves():
    """Code that builds a message passes it on as it is. A new exit is added here on purpose."""
    assert files_with(r"\.(brief|mask_error|masking_errors)\b|[mM]asker(\(.*\))?\.mask\b") == EXITS


def test_there_is_one_masker():
    assert files_with(r"""(?i)redact|["']\*\*\*["']|class \w*(mask|scrub|censor)""") == set()
