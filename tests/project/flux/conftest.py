from tests.sources.conftest import home, on_path, registry, tools  # noqa: F401
