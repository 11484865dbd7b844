import pytest

from moeverify.errors import UsageError
from moeverify.nightly.settings import Named, read_settings


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Read from a folder deep in the project, which has a pyproject.toml of its own."""
    for name in (".git", "src"):
        (tmp_path / name).mkdir()
    (tmp_path / "src" / "pyproject.toml").write_text('[project]\ndependencies = ["moeverify"]\n')
    monkeypatch.chdir(tmp_path / "src")

    def read(text):
        (tmp_path / "pyproject.toml").write_text(f"[tool.moeverify]\n{text}\n", encoding="utf-8-sig", newline="\r\n")
        return read_settings()

    return read


def test_paths_start_at_the_pyproject(settings, tmp_path):
    entry = 'kernel = "a"\nreason = "Slow to mend"\nstatus = "error"\nmessage = "KeyError"'
    (tmp_path / "known.toml").write_text(f"format = 1\n[[failure]]\n{entry}")
    (tmp_path / "saved.txt").touch()
    kernels = 'kernels = ["k.py:a", { spec = "k.py:b", op = "stage1" }, "k.py:a"]'
    found = settings(f'{kernels}\nknown-failures = "known.toml"\nhistory = "nights"\nregressions = "saved.txt"')
    assert found.kernels == [Named("k.py:a"), Named("k.py:b", "stage1")]
    assert (found.root, found.history) == (tmp_path, tmp_path / "nights")
    assert [entry.reason for entry in found.ledger] == ["Slow to mend"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("fuzz_minutes = 1", "Did you mean 'fuzz-minutes'"),
        ('fuzz-minutes = "1"', "fuzz-minutes must be a number"),
        ("fuzz-minutes = true", "fuzz-minutes must be a number"),
        ("fuzz-minutes = nan", "fuzz-minutes must be 0 or more"),
        ("bench-seconds = 0", "bench-seconds must be a positive number"),
        ('suites = "smoke"', "suites must be a list"),
        ('suites = ["smok"]', "Did you mean 'smoke'"),
        ("suites = []", "nothing would be checked"),
        ('compile = ["gxf942"]', "Did you mean 'gfx942'"),
        ('kernels = [{ spec = "k.py:a", op = "stage_1" }]', "Did you mean 'stage1'"),
        ('kernels = [{ op = "wgrad" }]', "in kernels: it needs a `spec`"),
        ('bench-cases = ["wgrad:T=x"]', "T must be a whole number"),
        ('bench-shapes = "absent.csv"', "absent.csv"),
        ('known-failures = "absent.toml"', "there is no ledger of known failures 'absent.toml'"),
        ('known-failures = ""', "known-failures must not be empty"),
        ("kernels = [", "cannot read"),
    ],
)
def test_a_mistake_is_named_before_the_night_begins(settings, text, complaint):
    with pytest.raises(UsageError) as raised:
        settings(text)
    assert complaint in str(raised.value)
