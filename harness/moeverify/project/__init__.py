"""The files that a user keeps in a project: the settings in `pyproject`, and the saved `regressions`.

`files` finds the project, and reads its text and TOML as people save them.
"""
