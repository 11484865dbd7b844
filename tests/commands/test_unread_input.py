"""What would make a run check less than its user meant is an error."""

import pytest

from moeverify.errors import UsageError
from moeverify.nightly.settings import read_settings
from moeverify.runner.selection import Selection
from moeverify_kernels import tuned

READERS = pytest.mark.parametrize("read", [read_settings, lambda: Selection().with_saved(None)], ids=["night", "run"])


@pytest.fixture
def pyproject(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyproject.toml"


@READERS
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[tool.moeverify]\nregresions = "a.txt"', "unknown key 'regresions'. Did you mean 'regressions'?"),
        ('[tool.moeverify]\nregressions = ""', "regressions must not be empty"),
        ('[tool.moeverify]\nregressions = ["a.txt"]', "regressions must be text in quotes"),
        ('[tool.moeverify]\nregressions = "savd.txt"', "no regression file 'savd.txt'. Did you mean 'saved.txt'?"),
        ("[[tool.moeverify]]", "is not a table"),
        ("[tool.moe-verify]\nbench = ", "cannot read"),
        *(
            (f"[{name}]\nbench = false", f"nothing reads [{name}]. Did you mean [tool.moeverify]?")
            for name in ("tool.moe-verify", "tool.MoEVerify", "tool.moverify", "tools.moeverify", "moeverify")
        ),
        ("[tool.moeverify]\n[tool.moe_verify]", "nothing reads [tool.moe_verify]"),
    ],
)
def test_whoever_reads_the_settings_names_a_mistake(pyproject, read, text, complaint):
    pyproject.with_name("saved.txt").touch()
    pyproject.write_text(text)
    with pytest.raises(UsageError, match=r"pyproject\.toml") as raised:
        read()
    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "[tool.verify]\n[tool.moe]\n[tool.pyverify]\nanything = 1",
        '[project.optional-dependencies]\nmoeverify = ["moeverify"]\n[tool.uv.sources.moeverify]\npath = "."',
        "[tool.other]\nbroken = ",
    ],
)
def test_other_tools_settings_are_left_alone(pyproject, text):
    pyproject.write_text(text)
    assert Selection().with_saved(None).saved.cases == []


def test_a_regression_file_that_is_a_broken_link_is_missing(pyproject):
    pyproject.with_name("moeverify-regressions.txt").symlink_to("moved.txt")
    with pytest.raises(UsageError, match="there is no regression file"):
        Selection().with_saved(None)


def test_save_starts_the_configured_file_that_other_commands_miss(moeverify, pyproject):
    pyproject.write_text('[tool.moeverify]\nregressions = "tests/saved.txt"')
    before = moeverify("list", "--suite", "smoke", "--op", "wgrad")
    assert (before.returncode, before.stdout) == (2, "")
    assert "run `moeverify save ID`" in before.stderr
    assert moeverify("save", "wgrad:T=77").returncode == 0
    assert [case.T for case in Selection().with_saved(None).saved.cases] == [77]


def test_a_table_with_no_rows_is_never_clean(moeverify, pyproject):
    pyproject.with_name("t.csv").write_text("token,model_dim,inter_dim,expert,topk\n,,,,\n# 1,32,32,1,1\n")
    checked = moeverify("configs", "t.csv")
    assert (checked.returncode, checked.stdout) == (2, "")
    assert "t.csv has a header but no rows" in checked.stderr
    pyproject.write_text('[tool.moeverify]\nbench-shapes = "t.csv"')
    with pytest.raises(UsageError, match="has a header but no rows"):
        read_settings()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("", "", "which MOEVERIFY_TUNED names, has no rows"),
        ("options", "optoins", "Did you mean 'options' by 'optoins'"),
        ("format_version", "format_verison", "Did you mean 'format_version' by 'format_verison'"),
    ],
)
def test_a_tuned_table_that_can_serve_no_launch(tmp_path, monkeypatch, old, new, complaint):
    header = f"format_version,gfx,cu_num,kernel_name,{','.join(tuned.SIZE_COLUMNS)},block_m,options,searched,config\n"
    (tmp_path / "tuned.csv").write_text(header.replace(old, new))
    monkeypatch.setenv(tuned.TABLE_VARIABLE, str(tmp_path / "tuned.csv"))
    with pytest.raises(tuned.TableError, match=complaint):
        tuned.tuned_config("moe_stage1", "sm_90", 132, {"T": 1})
