import json
import re

import pytest

from moeverify.aiter.findings import check_rows
from moeverify.aiter.rows import read_rows

STAGE1 = "opus_moe1_afp8_wfp4_bf16_t64x256_gs_qgb4_fp8"
STAGE2 = "opus_moe2_afp8_wfp4_fp8_t64x256x256_sbm64_rbn3072"
ROW = {
    "gfx": "gfx950",
    "cu_num": 256,
    "token": 128,
    "model_dim": 1024,
    "inter_dim": 512,
    "expert": 8,
    "topk": 2,
    "act_type": "ActivationType.Silu",
    "dtype": "torch.bfloat16",
    "q_dtype_a": "torch.float8_e4m3fn",
    "q_dtype_w": "torch.float4_e2m1fn_x2",
    "q_type": "QuantType.per_1x32",
    "use_g1u1": 1,
    "doweight_stage1": 0,
    "block_m": 64,
    "ksplit": 0,
    "us1": 11.875,
    "kernelName1": STAGE1,
    "err1": "1.2%",
    "us2": 8.125,
    "kernelName2": STAGE2,
    "err2": "0.0%",
    "us": 20.0,
    "run_1stage": 0,
    "xbf16": 0,
    "flat": 0,
    "tflops": 40.27,
    "bw": 648.81,
    "_tag": "",
}
TYPED = {**ROW, "err1": 0.012, "err2": 0.0, "_tag": None}
KEY = list(ROW)[2:14]
RESULTS = list(ROW)[14:24]
NO_RATES = {"tflops": 0, "bw": 0}
OTHER_FAMILY = {"kernelName1": "flydsl_moe1_t64", "kernelName2": "moe_ck2stages_gemm2_MulABScale"}
UNREAD = dict.fromkeys(["run_1stage", "xbf16", "flat", "tflops", "bw"])


def line(without=(), **changes):
    return ",".join(str(value) for name, value in {**ROW, **changes}.items() if name not in without) + "\n"


def table(*lines, without=()):
    return ",".join(name for name in ROW if name not in without) + "\n" + "".join(lines)


@pytest.fixture
def read(tmp_path):
    def read(data, name="t.csv"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_rows(tmp_path / name)

    return read


def findings(rows):
    return [str(finding).replace(f"{finding.row.path.parent}/", "") for finding in check_rows(rows)]


def rearranged(text, arrange):
    padded = [(row.split(",") + [""] * len(ROW))[: len(ROW)] for row in text.splitlines()]
    return "\n".join(",".join(arrange(cells)) for cells in padded)


BOTH = table(line(), line(without=["xbf16"], cu_num=128))
AS_SAVED = {
    "clean": BOTH,
    "bom and crlf": BOTH.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": BOTH.replace(",", "\t").encode("utf-16"),
    "decimal commas": re.sub(r"(?<=\d)\.(?=\d)", ",", BOTH.replace(",", ";")),
    "decimal commas but for percentages": re.sub(r"(?<=\d)\.(?=\d+;)", ",", BOTH.replace(",", ";")),
    "decimal commas but for a bare zero": re.sub(r"(?<=\d)\.(?=\d+;)", ",", BOTH.replace(",", ";")).replace("0%", "0"),
    "floats and fractions": BOTH.replace(",64,0,", ",64.0,0.0,").replace("1.2%", "0.012"),
    "exponents": BOTH.replace(",1024,", ",1.024E+03,").replace("648.81", "6.4881e2"),
    "capitals and spaces": BOTH.upper().replace(",", " , "),
    "lower case and bare names": re.sub(r"torch\.|\w+type\.", "", BOTH.lower()),
    "title and comments": f"Tuned, March\n\n```\n{BOTH}# note\n,,,\n```\n",
    "no trailing commas": BOTH.replace(",\n", "\n"),
    "padded": rearranged(BOTH, list),
    "reordered": rearranged(BOTH, reversed),
    "extra columns": rearranged(BOTH, lambda cells: ["note", *cells, "note"]),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows_and_findings(read, form):
    rows = read(AS_SAVED[form])
    assert [row.values for row in rows] == [TYPED, {**TYPED, **UNREAD, "cu_num": 128}]
    assert [(finding.row, finding.is_error) for finding in check_rows(rows)] == [(rows[1], False)]
    assert [(row.stage1_plan.kernel_id, row.stage2_plan.kernel_id) for row in rows] == [(1010, 2003)] * 2


@pytest.mark.parametrize(
    "columns",
    [
        KEY,
        list(ROW)[:-1],
        list(ROW)[1:],
        ["cu_num", *KEY, *RESULTS, "xbf16", "tflops", "bw", "_tag"],
        ["cu_num", *KEY, *RESULTS, "tflops", "bw", "xbf16", "_tag"],
        ["cu_num", *KEY, *RESULTS, "tflops", "bw", "_tag"],
    ],
)
def test_each_header_is_read_even_after_another_in_one_file(read, columns):
    rows = read(table(line(expert=9, bw=0)) + f"{','.join(columns)}\n{','.join(str(ROW[name]) for name in columns)}")
    assert rows[1].values == {name: TYPED[name] for name in columns}
    assert findings(rows) == []


def test_the_grouped_kernels_tables(read):
    key = ",".join(str({**ROW, "topk": -1}[name]) for name in KEY)
    header = f"gfx,cu_num,{','.join(KEY)},max_m,tile_m2,kernelName1,kernelName2,us,tflops,bw\n"
    rows = read(header + "".join(f"gfx1250,256,{key},{size},,grouped_1,grouped_2,4.5,0,0\n" for size in (16, 32)))
    assert [(row.values["max_m"], row.values["tile_m2"]) for row in rows] == [(16, None), (32, None)]
    assert [finding.is_error for finding in check_rows(rows)] == [False]
    (untuned,) = read(f"cu_num,{','.join(KEY)},gate_mode\n,{key},separated")
    assert untuned.values["gate_mode"] == "GateMode.SEPARATED"


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"kernelName2": STAGE2.replace("sbm64", "sbm32")}, "error: kernelName2: unknown Opus .*sort_block_m"),
        ({"kernelName1": STAGE2}, "error: kernelName1 names a kernel of the other stage"),
        ({"kernelName2": STAGE2.replace("sbm64", "sbm128")}, "error: block_m is 64, but opus_moe2.* blocks of 128"),
        ({"kernelName1": STAGE1.replace("t64", "t32")}, "error: block_m is 64, but opus_moe1.* blocks of 32"),
        ({"kernelName1": "", "block_m": ""}, "error: block_m is missing"),
        ({"inter_dim": 128, **NO_RATES}, "error: for opus_moe2.*, inter_dim must be at least 256"),
        ({"expert": 8192, **NO_RATES}, "error: for opus_moe1.*, the weights must take less than 4 GiB"),
        ({"model_dim": 1000, **OTHER_FAMILY, **NO_RATES}, "error: model_dim must be a multiple of the MX block"),
        ({"topk": 9, **NO_RATES}, "error: topk is 9, but there are only 8 experts"),
        ({"token": 0}, "error: token must be at least 1"),
        ({"token": '"1,024"'}, "error: token is '1,024', which is ambiguous"),
        ({"gfx": "gfx942"}, "error: Opus kernels need gfx950, not gfx942"),
        ({"gfx": "", "cu_num": 304}, "error: Opus kernels need gfx950, not gfx942, which cu_num 304"),
        ({"q_dtype_a": "torch.float8_e4m3fnuz"}, "error: Opus kernels need q_dtype_a"),
        ({"use_g1u1": 0}, "error: Opus kernels need use_g1u1 1"),
        ({"run_1stage": 1}, "error: Opus kernels need run_1stage 0"),
        ({"doweight_stage1": 1}, "error: .*doweight_stage1 must be 0"),
        ({"act_type": "ActivationType.Gelu"}, "error: .*but not act_type ActivationType.Gelu"),
        ({"gfx": "gfx942", "_tag": "flydsl_fallback"}, "warning: Opus kernels need gfx950"),
        ({"act_type": "Relu", **OTHER_FAMILY}, "warning: act_type is ActivationType.relu"),
        ({"us1": 15}, r"warning: us is 20, but us1 \+ us2 is 23.125"),
        ({"bw": -1}, "warning: bw is negative"),
        ({"us1": "inf"}, "warning: us1 must be a finite number"),
        ({"err2": "140%"}, "warning: err2 is 140.0%"),
        ({"tflops": 80}, "warning: tflops is 80, but the sizes and us give 40.27"),
        ({"token": 32768, **NO_RATES}, "warning: us is 20, which means 10308 TFLOP/s"),
        ({"us2": '"8,125"', "bw": '"648,81"', "us1": 11.8751}, "warning: us2 is '8,125', which is ambiguous"),
    ],
)
def test_each_defect_is_one_located_finding(read, changes, finding):
    (found,) = findings(read(table("\n", line(**changes))))
    assert re.match(f"t.csv:3: {finding}", found), found


def test_gelu_and_gates_are_fine_if_only_stage_2_is_opus(read):
    row = line(kernelName1="flydsl_moe1", act_type="ActivationType.Gelu", doweight_stage1=1)
    assert findings(read(table(row))) == []


@pytest.mark.parametrize("lost", list(ROW)[:-1])
def test_a_short_row_is_never_misread(read, lost):
    (row,) = read(table(line(without=[lost])))
    assert all(value in (None, TYPED[name]) for name, value in row.values.items())
    (finding, *_) = check_rows([row])
    assert finding.message.startswith("short row")
    if list(ROW).index(lost) > list(ROW).index("kernelName2"):
        assert not finding.is_error
        assert row.stage2_plan.name == STAGE2
    else:
        assert finding.is_error


def test_a_shift_that_would_choose_a_one_stage_kernel_is_an_error(read):
    (finding,) = check_rows(read(table(line(without=["run_1stage"], xbf16=1))))
    assert finding.is_error


def test_a_damaged_cell_does_not_hide_a_shift(read):
    (row,) = read(table(line(without=["flat"], ksplit="none?")))
    assert row.values == {**TYPED, **UNREAD, "ksplit": None}


def test_duplicates_across_files_are_errors_only_if_they_launch_otherwise(read):
    legacy = table(line(without=["gfx"]), line(without=["gfx"], **OTHER_FAMILY), without=["gfx"])
    unused = line(_tag="flydsl_fallback", **OTHER_FAMILY)
    same, other = findings([*read(table(line(), unused), "a.csv"), *read(legacy, "b.csv")])
    assert same == "b.csv:2: warning: duplicate key: the same as a.csv:2"
    assert other.startswith("b.csv:3: error: duplicate key: the same as a.csv:2, with another kernelName1, kernelName2")


def test_the_command(moeverify, tmp_path):
    other = line(q_type="QuantType.per_Token", **OTHER_FAMILY)
    (tmp_path / "good.csv").write_text(BOTH + other)
    (tmp_path / "bad.csv").write_text(table(line(token=64, kernelName2="opus\x1b[2J", **NO_RATES)))
    good = moeverify("configs", "good.csv", PYTHONPROFILEIMPORTTIME="1")
    assert good.returncode == 0
    assert "moeverify.aiter.rows" in good.stderr
    assert "torch" not in good.stderr
    assert f"stage 2, kernel 2003, {STAGE2}: 2 rows (lines 2-3)" in good.stdout
    assert "stage 2, other family, ck2stages: 1 row (line 4)" in good.stdout
    assert "other quantisation, bfloat16 float8_e4m3fn float4_e2m1fn_x2 per_Token: 1 row (line 4)" in good.stdout
    assert good.stdout.endswith("0 errors, 1 warning\n")
    assert (tmp_path / "good.csv").read_text() == BOTH + other

    both = moeverify("configs", "good.csv", "bad.csv", "--json")
    assert both.returncode == 1
    assert [row["token"] for row in json.loads(both.stdout)] == [128, 128, 128, 64]
    assert json.loads(both.stdout)[0] == TYPED
    assert "bad.csv:2: error: kernelName2" in both.stderr
    assert "\x1b" not in both.stderr

    absent = moeverify("configs", "good.csv", "absent.csv", "--json")
    assert (absent.returncode, absent.stdout) == (2, "")
    assert "cannot read absent.csv" in absent.stderr


@pytest.mark.known_answers
def test_aiters_own_tables(aiter_data):
    rows = [row for path in sorted((aiter_data / "aiter-configs").glob("*.csv")) for row in read_rows(path)]
    plans = [row.stage2_plan for row in rows if row.stage2_plan]
    assert (len(rows), len(plans), len({plan.kernel_id for plan in plans})) == (378, 51, 8)
    found = check_rows(rows)
    assert not any(finding.is_error for finding in found)
    short = [finding.row for finding in found if finding.message.startswith("short row")]
    assert [row.line for row in short] == [9, *range(11, 18)]
    assert all(row.stage2_plan and row.values["us"] and row.values["tflops"] is None for row in short)
    assert {finding.row.line for finding in found if finding.row not in short} == {*range(140, 147), 36}
