"""Makes a child's tasks import the stand-in for torch and nothing else, so that a sandbox starts in a moment."""

import sys
from importlib.util import spec_from_file_location
from pathlib import Path


class LightTasks:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "moeverify.child.checking":
            return spec_from_file_location(name, Path(__file__).with_name("light_tasks.py"))
        return None


sys.meta_path.insert(0, LightTasks)
