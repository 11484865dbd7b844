# An installed moeverify has registered it already, under this same name.
pytest_plugins = ["moeverify.plugin"]
