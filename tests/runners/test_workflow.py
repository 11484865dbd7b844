import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.main import get_command

from moeverify.cli import app

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / ".github" / "workflows" / "moeverify.yml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_finds_nothing():
    command = ["actionlint", "-config-file", ROOT / ".github" / "actionlint.yaml", WORKFLOW]
    lint = subprocess.run(command, capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout + lint.stderr


def test_the_workflows_commands_are_understood():
    lines = [shlex.split(line) for line in re.findall(r"\.venv/bin/moeverify ([^|\n]+)", WORKFLOW.read_text())]
    assert {name for name, *_ in lines} >= {"compile", "run", "merge"}
    for name, *arguments in lines:
        get_command(app).commands[name].make_context(name, arguments)
