import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

SSHD = shutil.which("sshd", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
CASES = [f"wgrad:T={tokens}" for tokens in (1, 2, 3, 4, 5)]

pytestmark = pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="needs OpenSSH's ssh and sshd")


@pytest.fixture(scope="module")
def ssh_config(tmp_path_factory):
    """Of a client that reaches `runner`, an sshd on loopback, with keys that only this test knows."""
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user", "stranger"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "AuthenticationMethods publickey\nStrictModes no\nPidFile none\nUsePAM no\n"
    )
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host runner\nIdentityFile {folder}/user\nHost locked\nIdentityFile {folder}/stranger\n"
        f"Host *\nHostName 127.0.0.1\nPort {port}\nUserKnownHostsFile {folder}/known_hosts\n"
        "IdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
    )
    log = folder / "log"
    log.touch()
    with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", log]) as server:
        try:
            while "Server listening" not in log.read_text():
                if server.poll() is not None and "privilege separation directory" in log.read_text():
                    pytest.skip(f"as root, sshd needs a folder of its own: {log.read_text().strip()}")
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield folder / "config"
        finally:
            server.terminate()


@pytest.fixture
def host(ssh_config, tmp_path_factory, subject):
    """The spec of a host with a folder of its own, which alone holds the kernel."""

    def host(name="runner", python=None, addition=""):
        folder = tmp_path_factory.mktemp("host")
        (folder / "theirs.py").write_text(Path(subject("plain:sound").rpartition(":")[0]).read_text() + addition)
        (folder / "pytest").mkdir()
        (folder / "pytest" / "notes.txt").write_text("mine")
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)  # noqa: PTH100
        python = python or shlex.join(["env", f"PYTHONPATH={path}", "TRITON_INTERPRET=1", sys.executable])
        return f"ssh={name}//ssh_config={ssh_config}//python={python}//chdir={folder}"

    return host


def folder_of(spec):
    return Path(spec.rpartition("chdir=")[2])


def test_results_come_back_from_two_hosts_that_share_no_folder_with_the_run(moeverify, host):
    signing = "\n\ndef signs(grad, input, topk_ids, topk_weights, weight_shape):\n"
    signing += "    open('called', 'w').close()\n    return raises(grad, input, topk_ids, topk_weights, weight_shape)\n"
    hosts = [host(addition=signing), host(addition=signing)]
    options = [*(f"--tx={spec}" for spec in hosts), *(f"--case={case}" for case in CASES)]
    run = moeverify("run", "--kernel", "theirs.py:signs", *options, "--out", "out")
    assert run.returncode == 1, run.stderr
    assert [row["status"] for row in moeverify.results()] == ["error", *["passed"] * 4]
    assert len(json.loads((moeverify.folder / "out" / "run.json").read_text())["hosts"]) == 2
    assert [entry.name for entry in moeverify.folder.iterdir()] == ["out"]
    for folder in map(folder_of, hosts):
        assert {entry.name for entry in folder.iterdir()} - {"__pycache__"} == {"theirs.py", "called", "pytest"}
        assert [entry.name for entry in (folder / "pytest").iterdir()] == ["notes.txt"]


def test_pytest_itself_reaches_a_host(moeverify, host):
    moeverify.program = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "-pmoeverify.plugin"]
    options = ("--moe-kernel=theirs.py:sound", f"--moe-case={CASES[0]}", "--moe-out=out")
    run = moeverify(
        "--pyargs", "moeverify_suites", "--dist=load", f"--tx={host()}", *options, PYTHONPATH=os.pathsep.join(sys.path)
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert [(row["status"], row["evidence"]) for row in moeverify.results()] == [("passed", "interpreted")]


def test_hosts_with_different_kernels_are_refused(moeverify, host):
    run = moeverify("run", "--kernel", "theirs.py:sound", "--tx", host(), "--tx", host(addition="# Edited.\n"))
    assert (run.returncode, "have different kernels" in run.stderr) == (2, True)


@pytest.mark.parametrize(
    ("differently", "cause"),
    [
        ({"name": "locked"}, "on locked over ssh"),
        ({"python": "no-such-python"}, "cannot start no-such-python on runner"),
        ({"python": f"{sys.executable} -I -S"}, "No module named 'moeverify'"),
    ],
)
def test_a_host_that_cannot_work_is_named_before_anything_is_written(moeverify, host, differently, cause):
    run = moeverify("run", "--tx", host(**differently))
    assert (run.returncode, cause in run.stderr, "Traceback" in run.stderr) == (2, True, False), run.stderr
    assert list(moeverify.folder.iterdir()) == []


@pytest.mark.parametrize("arguments", ["--tx runner", "--tx 0*popen", "--tx ssh", "--tx popen -n 2"])
def test_a_malformed_host_is_a_usage_error(moeverify, arguments):
    run = moeverify("run", *arguments.split())
    assert (run.returncode, "*ssh=" in run.stderr, "Traceback" in run.stderr) == (2, True, False)
