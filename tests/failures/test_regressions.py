import pytest

from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.project.regressions import read_regressions, regression_path, save_regression
from moeverify.runner.selection import Selection

OLD, NEW = parse_case("wgrad:T=3"), parse_case("stage2:T=7,bias=1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["# Größe\r\n\r\n  wgrad: T = 3  # note\r\n", "'wgrad:T=3'", "wgrad:T=3\nwgrad:T=3\n"])
def test_saving_keeps_what_a_person_wrote(tmp_path, encoding, text):
    path = tmp_path / "saved.txt"
    path.write_bytes(before := text.encode(encoding))
    assert save_regression(path, NEW, "two\nlines")
    assert not save_regression(path, NEW, "")
    assert path.read_bytes().startswith(before)
    assert read_regressions(path).cases == [OLD, NEW]
    assert [entry.name for entry in tmp_path.iterdir()] == ["saved.txt"]


@pytest.mark.parametrize(
    ("text", "words"),
    [("wgrad:\nwgrad:t=3\n", "line 2: .*Did you mean 'T'"), ("# moeverify regressions, format 2", "format version 2")],
)
def test_a_file_that_cannot_be_read_is_left_alone(tmp_path, text, words):
    (path := tmp_path / "saved.txt").write_text(text)
    with pytest.raises(UsageError, match=words):
        save_regression(path, NEW, "")
    assert path.read_text() == text


@pytest.mark.parametrize("name", ["moeverify-regressions.txt", "tests/moe.txt"])
def test_it_is_found_from_anywhere_in_the_users_repository(tmp_path, monkeypatch, name):
    (tmp_path / ".git").mkdir()
    (tmp_path / "src").mkdir()
    if "/" in name:
        (tmp_path / "pyproject.toml").write_text(f'[tool.moeverify]\nregressions = "{name}"')
    monkeypatch.chdir(tmp_path / "src")
    save_regression(regression_path(None), NEW, "")
    assert NEW.id in (tmp_path / name).read_text()
    assert Selection(suites=["smoke"]).with_saved(None).cases({"stage2": None})[0] == NEW
    assert Selection(case_ids=[OLD.id]).with_saved(None).cases({"stage2": None, "wgrad": None}) == [OLD]
