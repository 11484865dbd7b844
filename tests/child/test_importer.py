"""One import of torch for a whole command, under a stand-in that tells which process imported it."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from tasks import call

from moeverify.child.importer import sharing_imports
from moeverify.child.sandbox import Death, Sandbox
from moeverify.machine.leases import pinning
from moeverify.machine.unseen_gpus import VISIBILITY_VARIABLES
from moeverify.records.machine import Gpu

TASKS = "moeverify.child.checking"


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "subjects" / "rocm_torch")
    monkeypatch.setenv("STAND_IN", "")
    for name in (*VISIBILITY_VARIABLES, "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)


def origin(environment=None):
    with closing(Sandbox(environment)) as sandbox:
        return sandbox.run(call(f"{TASKS}:origin"))


def test_sandboxes_share_one_import_and_keep_their_own_environment_and_folder(monkeypatch, tmp_path):
    with sharing_imports():
        first = origin({"OWN": "1"})
        monkeypatch.chdir(tmp_path)
        second = origin({"OWN": "2"})
    assert first["importer"] == second["importer"]
    assert (first["own"], second["own"], second["folder"]) == ("1", "2", str(tmp_path))
    assert not psutil.pid_exists(first["importer"])
    assert origin()["importer"] != first["importer"]


def test_a_process_with_another_environment_or_a_pin_on_rocm_imports_for_itself(monkeypatch):
    with sharing_imports():
        shared = origin()["importer"]
        assert origin(pinning(Gpu("stand-in", "gfx950", 1, 1, "card", "1")))["importer"] != shared
        monkeypatch.setenv("LD_BIND_NOW", "1")
        assert origin()["importer"] != shared


@pytest.mark.parametrize("module", ["torch", "sitecustomize"])
def test_so_does_one_whose_path_leads_to_other_modules(monkeypatch, tmp_path, module):
    for name in (module, "light_tasks"):
        shutil.copy(Path(__file__).parents[1] / "subjects" / "rocm_torch" / f"{name}.py", tmp_path)
    with sharing_imports():
        shared = origin()["importer"]
        monkeypatch.syspath_prepend(tmp_path)
        assert origin()["importer"] != shared


def test_an_import_that_forbids_forking_is_not_shared(monkeypatch):
    monkeypatch.setenv("STAND_IN", "thread")
    with sharing_imports():
        assert origin()["importer"] != origin()["importer"]


def test_a_crash_keeps_its_signal_and_a_dead_importer_costs_no_request():
    with sharing_imports():
        with closing(Sandbox()) as sandbox, pytest.raises(Death) as death:
            sandbox.run(call(f"{TASKS}:crash"))
        assert death.value.exit_code == -6
        psutil.Process(shared := origin()["importer"]).kill()
        assert origin()["importer"] != shared


def test_a_temporary_folder_too_deep_for_a_socket_costs_no_request(monkeypatch, tmp_path):
    (deep := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    with sharing_imports():
        assert origin()["importer"] != origin()["importer"]


def test_it_ends_with_a_command_that_is_killed():
    code = "from moeverify.child.importer import *\nwith sharing_imports(): "
    code += "print(os.environ['_MOEVERIFY_IMPORTER'], flush=True); input()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "_MOEVERIFY_IMPORTER": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) as command:
        folder = Path(command.stdout.readline().decode().strip())
        assert folder.is_dir()
        (importer,) = psutil.Process(command.pid).children()
        command.kill()
    assert all(process.status() == "zombie" for process in psutil.wait_procs([importer], timeout=20)[1])
    assert not folder.exists()
