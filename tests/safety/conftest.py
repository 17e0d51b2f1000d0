"""Ordinary mistakes that must not skip a gate, lose data or print a secret."""

from tests.cli.conftest import kubectl, plain_environment, shop  # noqa: F401
from tests.controller.conftest import controller_kubeconfig, world  # noqa: F401
from tests.engine.conftest import admission, app, cluster, group, helm, kube, relay  # noqa: F401
from tests.fleet.testbed import testbed  # noqa: F401
from tests.notify.sinks import sink  # noqa: F401
