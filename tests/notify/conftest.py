from tests.notify.sinks import sink  # noqa: F401
