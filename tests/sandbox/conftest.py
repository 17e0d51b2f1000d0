import pytest

from tests.sandbox.support import Kubectl


@pytest.fixture
def kubectl(flotil_sandbox, flotil_namespace):
    return Kubectl(flotil_sandbox, flotil_namespace)
