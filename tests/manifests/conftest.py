from functools import partial

import pytest

from flotil.sandbox import find_binaries
from tests.manifests.kubectl import kubectl_reads


@pytest.fixture(scope="session")
def ask_kubectl():
    return partial(kubectl_reads, find_binaries().kubectl)
