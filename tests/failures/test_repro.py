import json
import subprocess
import zipfile

import pytest

from moeverify.records.bundle import Manifest, write_bundle

KERNEL = """
import torch

def wgrad(grad, input, topk_ids, topk_weights, weight_shape):  # revision {revision}
    dw = torch.zeros(weight_shape, dtype=grad.dtype, device=grad.device)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero().T
        dw[expert] = (grad[tokens].float() * {gates}).T @ input[tokens].float()
    return dw
"""


def test_git_bisect_finds_the_commit_and_skips_one_that_has_no_verdict(moeverify):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, cwd=moeverify.folder, capture_output=True, text=True, check=True).stdout

    git("init")
    for revision, gates in enumerate([*["topk_weights[tokens, slots, None]"] * 4, "1", "1"]):
        name = "renamed" if revision == 2 else "wgrad"
        source = KERNEL.format(revision=revision, gates=gates).replace("def wgrad", f"def {name}")
        (moeverify.folder / "k.py").write_text(source)
        git("add", "k.py")
        git("commit", "-m", f"revision {revision}")
    git("bisect", "start", "HEAD", "HEAD~5")
    git("bisect", "run", *moeverify.program, "repro", "wgrad:T=4", "--kernel", "k.py:wgrad")
    log = git("bisect", "log").splitlines()
    assert log[-1].startswith("# first bad commit")
    assert log[-1].endswith("revision 4")
    assert [line for line in log if line.startswith("# skip") and line.endswith("revision 2")]


@pytest.mark.parametrize(
    ("kernel", "typed", "shown"),
    [
        ("plain:ignores_gates", "p 'shapes', list(output.shape), list(expected.shape)", "[4, 64, 64], [4, 64, 64]"),
        ("plain:raises", "p 'shapes', list(dw.shape)", "'shapes', [4, 64, 64]"),
    ],
)
def test_pdb_stops_where_the_tensors_are(moeverify, subject, kernel, typed, shown):
    command = [*moeverify.program, "repro", "wgrad:T=1", "--kernel", subject(kernel), "--pdb"]
    run = subprocess.run(command, input=f"{typed}\nc\n", capture_output=True, text=True, timeout=300)
    assert shown in run.stdout
    assert run.returncode == 1


def test_a_gpus_failure_that_the_interpreter_does_not_show_is_not_cleared(moeverify, subject):
    found = Manifest("moe_wgrad", "wgrad:T=3", arch="sm_90", formats="gfx942", evidence="device")
    write_bundle(moeverify.folder / "found.zip", found, {})
    run = moeverify("repro", "found.zip", "--interpret")
    assert "with the formats of gfx942" in run.stdout
    assert "found on sm_90 does not show in the interpreter. That does not clear the kernel" in run.stdout
    assert run.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["wgard:T=3"], "Did you mean 'wgrad'"),
        (["wgrad:topk=3"], "Did you mean 'top_k'"),
        (["wgrad:routing=hott"], "Did you mean 'hot'"),
        (["stage1:D=100"], "the nearest are 96 and 128"),
        (["wgrad:", "--only", "crash"], "Did you mean 'crashed'"),
        (["fonud.zip"], "there is no bundle 'fonud.zip'. Did you mean 'found.zip'"),
        (["torn.zip"], "torn.zip is damaged: it is not a whole zip file"),
        (["altered.zip"], "tensors.safetensors does not have the SHA-256"),
        (["mistyped.zip"], "Did you mean 'exact'"),
        (["newer.zip"], "format version 99"),
        (["found.zip"], "never runs code that you have not named"),
    ],
)
def test_a_mistake_gets_its_cause_and_the_nearest_choice(moeverify, arguments, words):
    folder = moeverify.folder
    write_bundle(folder / "found.zip", Manifest("evil.py:run", "wgrad:"), {"tensors.safetensors": b"1234"})
    (folder / "torn.zip").write_bytes((folder / "found.zip").read_bytes()[:-30])
    with zipfile.ZipFile(folder / "found.zip") as archive:
        manifest = json.loads(archive.read("bundle.json"))
    for name, changes in {
        "altered": {},
        "mistyped": {"case": "wgrad:data=exakt"},
        "newer": {"format_version": 99},
    }.items():
        with zipfile.ZipFile(folder / f"{name}.zip", "w") as archive:
            archive.writestr("bundle.json", json.dumps({**manifest, **changes}))
            archive.writestr("tensors.safetensors", b"1235")
    run = moeverify("repro", *arguments)
    assert words in run.stderr
    assert (run.returncode, "Traceback" in run.stderr) == (125, False)
