import pytest

from moeverify.errors import UsageError
from moeverify.nightly.ledger import read_ledger

START = 'format = 1\n\n[[failure]]\nkernel = "mine"\nreason = "Awaiting a new tile"\n'
MISMATCH = f'{START}status = "mismatch"\n'


@pytest.fixture
def ledger(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "ledger.toml").write_bytes(text.encode(encoding))
        return read_ledger(tmp_path / "ledger.toml")

    return read


def test_an_entry_covers_only_its_symptom(ledger, made):
    (entry,) = ledger(f'{MISMATCH}cause = "truncation"\nwhere = "T > 64 and T % 2 != 0, dtype = bf16"\narch = "sm_90"')
    assert entry.symptom == "mismatch (truncation) where T > 64 and T % 2 != 0 and dtype = bf16 on sm_90"
    assert entry.covers(made.result(65, "mismatch", "truncation"))
    assert entry.covers(made.result(65, "mismatch", "truncation", "ties rounded away"))
    others = [
        made.result(63, "mismatch", "truncation"),
        made.result(66, "mismatch", "truncation"),
        made.result("65,dtype=fp16", "mismatch", "truncation"),
        made.result(65, "mismatch", "routes lost"),
        made.result(65, "mismatch"),
        made.result(65, "memory", "truncation"),
        made.result(65, "mismatch", "truncation", kernel="yours"),
        made.result(65, "mismatch", "truncation", arch="gfx942"),
        made.result(65, "mismatch", "truncation", evidence="compiled"),
    ]
    assert not list(filter(entry.covers, others))


def test_an_entry_with_no_cause_does_not_cover_a_named_one(ledger, made):
    (entry,) = ledger(f'{MISMATCH}case = "wgrad:T=65"\nmessage = "are wrong"')
    assert entry.covers(made.result(65, "mismatch", message="3 of 9 elements are wrong"))
    assert not entry.covers(made.result(65, "mismatch", "routes lost", message="3 of 9 elements are wrong"))
    assert not entry.covers(made.result(65, "mismatch", message="it returned None"))
    assert not entry.covers(made.result(66, "mismatch", message="3 of 9 elements are wrong"))


def test_namesakes_are_told_apart_by_their_specs(ledger, made):
    (entry,) = ledger(MISMATCH.replace('"mine"', '"old.py:mine"') + 'where = "T = 1"')
    covered = [entry.covers(made.result(1, "mismatch", kernel=name)) for name in ("mine", "old.py:mine", "new.py:mine")]
    assert covered == [True, True, False]


@pytest.mark.parametrize(
    ("encoding", "end", "space"), [("utf-8-sig", "\r\n", "\xa0"), ("utf-16", "\r\n", " "), ("cp1252", "\r", " ")]
)
def test_it_reads_alike_however_it_was_saved(ledger, encoding, end, space):
    text = f'# José knows\n{MISMATCH}where = "T = 1"\n'
    assert ledger(text.replace("\n", end).replace(" ", space), encoding) == ledger(text) != []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (MISMATCH, "failure 1: it would hide every failure"),
        (f'{MISMATCH}message = " "', "message must not be empty"),
        (f'{MISMATCH}where = ","', "is not a condition"),
        (MISMATCH.replace("reason", "# reason"), "it needs a `reason`"),
        (f'{START}status = "passed"\nwhere = "T = 1"', "unknown status 'passed'"),
        (f'{MISMATCH}cause = "route lost"', "Did you mean 'routes lost'"),
        (f'{MISMATCH}mesage = "wrong"', "Did you mean 'message'"),
        (f'{MISMATCH}where = "topk > 2"', "Did you mean 'top_k'"),
        (f'{MISMATCH}where = "layout = od"', "Did you mean 'odd'"),
        (f'{MISMATCH}where = "T > many"', "'many' is not a number"),
        (f'{MISMATCH}where = "T is large"', "is not a condition"),
        (f"{MISMATCH}where = 3", "where must be text in quotes"),
        (f'{MISMATCH}case = "wgrad:Q=1"', "unknown wgrad field 'Q'"),
        (MISMATCH.replace("[[failure]]", "[failure]"), "with two brackets"),
        (MISMATCH.replace("format = 1", ""), "must begin with `format = 1`"),
        ("format = 2\n[novelty]", "has format version 2"),
        (f"{MISMATCH}where = T > 1", "line 7"),
    ],
)
def test_a_mistake_is_named(ledger, text, complaint):
    with pytest.raises(UsageError, match=r"ledger\.toml") as raised:
        ledger(text)
    assert complaint in str(raised.value)
