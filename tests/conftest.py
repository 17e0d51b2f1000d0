pytest_plugins = ["flotil.testing"]
