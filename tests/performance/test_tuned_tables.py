import os
import re

import pytest

import moeverify_kernels
from moeverify.aiter.findings import check_rows
from moeverify.aiter.rows import read_rows
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.records.machine import Gpu
from moeverify.tune.table import Replacement, TunedTable, entry_for, key_fields
from moeverify_kernels import tuned
from moeverify_kernels.tuned import TableError, read_table, rounded_tokens, tuned_config, tuned_fields

GPU = Gpu("card", "sm_90", 1, 132, "id", "0")
STAGE2 = parse_case("stage2:T=16,E=384,top_k=6,D=7168,I=512,block_size_m=16")
SIZES = {"T": 16, "E": 384, "top_k": 6, "D": 7168, "I": 512}
STAGE1 = parse_case("stage1:T=16,E=384,top_k=6,D=7168,I=512,activation=situv2")
ENTRIES = [
    entry_for("moe_stage2", GPU, STAGE2, [], '{"n": 1}', 10),
    entry_for("moe_stage2", GPU, STAGE2.but(block_size_m=64), ["block_size_m"], '{"n": 2}', 9),
    entry_for("moeverify_kernels:moe_stage1", GPU, STAGE1, [], '{"n": 3}', 20),
    entry_for("some/=cmd.py:moe_wgrad", GPU, parse_case("wgrad:N=40,dtype=fp16"), [], "-1", 30),
]


@pytest.fixture
def table(tmp_path, monkeypatch):
    table = TunedTable(tmp_path / "tuned.csv")
    table.apply([Replacement(None, entry) for entry in ENTRIES])
    monkeypatch.setenv(tuned.TABLE_VARIABLE, str(table.path))
    monkeypatch.setattr(tuned, "_SHIPPED", tmp_path / "shipped")
    return table


def meaning(entries):
    return [(entry.owner, entry.key, entry.searched, entry.config) for entry in entries]


def test_tokens_are_rounded_as_aiter_does():
    tokens = (0, 1, 3, 16, 17, 32767, 32768, 131071, 131072, 10**6)
    assert list(map(rounded_tokens, tokens)) == [1, 1, 4, 16, 32, 32768, 32768, 32768, 131072, 131072]


def test_a_launch_finds_only_the_entry_that_won_for_it(table):
    def config(kernel="moe_stage2", arch="sm_90", units=132, **changes):
        return tuned_config(kernel, arch, units, {**SIZES, "block_size_m": 16, **changes})

    assert config() == config(T=9) == config(arch="90") == config(doweight=True) == {"n": 1}
    assert config(block_size_m=64) == {"n": 2}
    assert tuned_config("moe_stage1", "sm_90", 132, key_fields(STAGE1)) == {"n": 3}
    misses = [{"T": 17}, {"arch": "gfx950"}, {"arch": None}, {"units": 114}, {"block_size_m": 32}, {"bias": True}]
    assert [config(**miss) for miss in misses] == [None] * len(misses)
    assert tuned_config("moe_stage2", "sm_90", 132, {"T": 16}) is None
    assert tuned_config("moe_wgrad", "sm_90", 132, key_fields(parse_case("wgrad:N=40,dtype=fp16"))) is None
    assert tuned_fields("moe_stage2", "sm_90", 132, {**SIZES, "block_size_m": 16}) == {"block_size_m": "64"}
    assert tuned_fields("moe_stage1", "sm_90", 132, SIZES) is None


def test_the_users_table_comes_before_the_shipped_ones(table, tmp_path):
    shipped = [entry_for("moe_stage2", GPU, STAGE2.but(T=tokens), [], '"shipped"') for tokens in (16, 32)]
    TunedTable(tmp_path / "shipped" / "sm_90.csv").apply([Replacement(None, entry) for entry in shipped])
    assert [tuned_config("moe_stage2", "sm_90", 132, {**SIZES, "T": t}) for t in (16, 32)] == [{"n": 1}, "shipped"]


def test_configs_reads_the_table_without_a_finding(table):
    rows = read_rows(table.path)
    assert check_rows(rows) == []
    assert [(row.sizes, row.is_a8w4) for row in rows[2:]] == [
        ((16, 7168, 512, 384, 6), True),
        ((64, 40, 64, 4, 2), False),
    ]


def test_users_text_is_no_formula_and_comes_back_unchanged(table):
    assert ",'=cmd.py:moe_wgrad," in table.path.read_text()
    assert table.path.read_text().endswith(",'-1\n")
    assert table.entries() == ENTRIES


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"My table\n\n{text}# the end\n,,,\n".encode(),
        lambda text: text.replace(",", ";").replace(";132;", "; 132,0 ;").replace("cu_num", "CU Num").encode(),
    ],
)
def test_a_table_reads_the_same_as_people_save_it(table, save):
    table.path.write_bytes(save(table.path.read_text()))
    assert meaning(read_table(table.path)) == meaning(ENTRIES)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\n1,sm_90", "\n2,sm_90", "line 2: the row has format version 2"),
        (",7168,", ",7.168,", "line 2: model_dim must be a whole number"),
        ('""n"": 2}', '""n"": 2', "line 3: config must be JSON"),
        (",'-1\n", "", "line 5: 21 cells for 22 columns"),
        (",moe_stage2,", ",,", "line 2: kernel_name must name a kernel"),
        (",block_size_m,", ",tile,", "line 3: searched names tile"),
        (",config\n", ",konfig\n", "line 1: the header must have the column config"),
        ("format_version,", "", "line 1: this is no table of `moeverify tune`"),
    ],
)
def test_a_damaged_table_is_named_with_its_line_and_never_overwritten(table, old, new, cause):
    table.path.write_text(damaged := table.path.read_text().replace(old, new, 1))
    with pytest.raises(TableError, match=re.escape(f"{table.path}, {cause}")):
        tuned_config("moe_stage2", "sm_90", 132, SIZES)
    with pytest.raises(UsageError, match=re.escape(cause)):
        table.apply([Replacement(ENTRIES[0], None)])
    assert table.path.read_text() == damaged


def test_an_update_keeps_other_rows_and_columns_and_yields_to_another_run(table):
    header, *rows = table.path.read_text().splitlines()
    table.path.write_text("\n".join([f"{header},Owner", *(f"{row},me" for row in rows)]))
    first, second = (Replacement(ENTRIES[0], entry_for("moe_stage2", GPU, STAGE2, [], text)) for text in "56")
    assert table.apply([first, Replacement(ENTRIES[2], None)]) == []
    assert table.apply([second]) == [second]
    kept = [(entry.config, entry.cells["Owner"]) for entry in table.entries()]
    assert kept == [("5", ""), ('{"n": 2}', "me"), ("-1", "me")]


def test_a_write_that_fails_leaves_the_old_table(table, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UsageError, match="No space left"):
        table.apply([Replacement(ENTRIES[0], None)])
    assert table.entries() == ENTRIES
    assert not list(table.path.parent.glob("*.draft"))


def test_every_shipped_entry_is_found_by_its_launch_and_is_a_candidate():
    entries = [entry for path in tuned._SHIPPED.glob("*.csv") for entry in read_table(path)]
    assert entries
    for entry in entries:
        case = parse_case(entry.cells["case_id"])
        fields = {name: getattr(case, name) for name in ("T", "E", "top_k", "block_size_m", *case.dimensions())}
        assert tuned_config(*entry.owner, fields) in getattr(moeverify_kernels, entry.owner[0]).moeverify["candidates"](
            case
        )
