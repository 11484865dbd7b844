"""A misspelt column must not be taken for an absent one, nor somebody's own column for a misspelt one."""

import re

import pytest

from moeverify.aiter.columns import GROUPED_TILING, KERNELS, KEY, MORE_KEY, SIZES
from moeverify.aiter.rows import read_rows
from moeverify.errors import UsageError

TUNED = ("gfx", "cu_num", *KEY, "block_m", "ksplit", "us1", *KERNELS, "err1", "err2", "us", "run_1stage", "tflops")
GROUPED = ("gfx", "cu_num", *KEY, *GROUPED_TILING, *KERNELS, "us")
OWN_COLUMNS = ("note", "flag", "date", "user", "err", "model", "hidden", "hidden_dim", "intermediate_dim", "block_id")
OWN_COLUMNS += ("shared_experts", "num_warps", "tile_size", "out_dtype", "us_ref", "case", "Unnamed: 0", "")


@pytest.fixture
def read(tmp_path):
    def read(columns):
        (tmp_path / "t.csv").write_text(f"A title\n{','.join(columns)}\n{','.join('1' for _ in columns)}\n")
        return read_rows(tmp_path / "t.csv")

    return read


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("doweight_stage_l", "doweight_stage1"),
        ("doweight_stg1", "doweight_stage1"),
        ("act_typ", "act_type"),
        ("Act Tpye", "act_type"),
        ("kernalName1", "kernelName1"),
        ("kernelNamel", "kernelName1"),
        ("kernelName", "kernelName2"),
        ("q_dtype_b", "q_dtype_w"),
        ("use_glul", "use_g1u1"),
        ("gxf", "gfx"),
        ("block_m (rows)", "block_m"),
        ("**block_m**", "block_m"),
        ("tflop", "tflops"),
        ("split_k", "ksplit"),
        ("activation", "act_type"),
        ("doweight", "doweight_stage1"),
        ("block_size_m", "block_m"),
    ],
)
def test_a_near_miss_is_named_with_what_was_meant(read, given, meant):
    with pytest.raises(UsageError, match=re.escape(f"line 2: unknown column '{given}'. Did you mean '{meant}'")):
        read([given if name == meant else name for name in TUNED])


@pytest.mark.parametrize("meant", [name for name in (*KEY, *MORE_KEY, *KERNELS, "block_m") if name not in SIZES])
def test_any_lost_letter_is_noticed(read, meant):
    others = [name for name in (*TUNED, *MORE_KEY) if name != meant]
    for letter in re.finditer("[^_]", meant):
        with pytest.raises(UsageError, match=f"Did you mean '{meant}'"):
            read([*others, meant[: letter.start()] + meant[letter.end() :]])


def test_a_misspelt_size_is_suggested_too(read):
    with pytest.raises(UsageError, match=r"with the column expert\. Did you mean 'expert' by 'experts'\?"):
        read(["experts" if name == "expert" else name for name in TUNED])


@pytest.mark.parametrize("columns", [SIZES, KEY, TUNED, GROUPED])
def test_other_columns_are_passed_over(read, columns):
    assert read([*columns, *OWN_COLUMNS])[0].values == read(columns)[0].values


def test_a_likeness_to_a_column_that_is_there_is_no_mistake(read):
    alike = ["block_n", "doweight_stage2", "kernelName3", "activation", "kernel_name"]
    assert read([*TUNED, *alike])[0].values.keys() == {*TUNED, "kernel_name"}


def test_a_second_header_is_checked_too(tmp_path):
    sizes = ",".join(SIZES)
    (tmp_path / "t.csv").write_text(f"{sizes},act_type\n1,32,32,1,1,Silu\n{sizes},act_typ\n1,32,32,1,1,Gelu\n")
    with pytest.raises(UsageError, match="line 3: unknown column 'act_typ'"):
        read_rows(tmp_path / "t.csv")
