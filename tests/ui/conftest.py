from tests.controller.conftest import controller_kubeconfig, git, world  # noqa: F401
