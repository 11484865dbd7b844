import json

import pytest

from moeverify.aiter.shapes import read_shapes
from moeverify.errors import UsageError
from moeverify.ops import parse_case
from moeverify.records.kernel_info import KernelInfo
from moeverify.runner.selection import Selection
from moeverify.suites.tile_configs import read_tile_configs

HEADER = "token,model_dim,inter_dim,expert,topk,act_type,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1,block_m"
TYPES = "torch.float8_e4m3fn,torch.float4_e2m1fn_x2,QuantType.per_1x32"
CLEAN = f"""{HEADER}
16,2048,256,8,2,ActivationType.Swiglu,{TYPES},1,0,64
300,512,128,4,1,ActivationType.Silu,{TYPES},1,1,
"""
EXPECTED = [
    parse_case("stage1:T=16,E=8,top_k=2,D=2048,I=256,activation=swiglu,block_size_m=64"),
    parse_case("stage2:T=16,E=8,top_k=2,D=2048,I=256,block_size_m=64"),
    parse_case("stage1:T=300,E=4,top_k=1,D=512,I=128,doweight=1,block_size_m=128"),
    parse_case("stage2:T=300,E=4,top_k=1,D=512,I=128,doweight=0,block_size_m=128"),
]
AS_SAVED = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace("\n16;", "\n16,0;").encode(),
    "floats": CLEAN.replace(",2048,", ",2048.0,").encode(),
    "capitals and spaces": CLEAN.upper().replace(",", " , ").encode(),
    "title and comments": f"Größen, März\n\n{CLEAN}# note\n,,,\n".encode("cp1252"),
    "reordered": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()).encode(),
    "short rows": CLEAN.replace("block_m", "block_m,us,_tag").encode(),
    "concatenated": (CLEAN + CLEAN).encode(),
}


def read(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_shapes(tmp_path / "t.csv")


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    assert read(tmp_path, AS_SAVED[form]).cases == EXPECTED


def test_other_quantisations_are_counted_not_dropped_silently(tmp_path):
    shapes = read(tmp_path, CLEAN.replace("per_1x32,1,1", "per_Token,1,1"))
    assert shapes.cases == EXPECTED[:2]
    assert shapes.remarks[0].endswith("were passed over, 1 in all (lines 3).")


def test_grouped_rows_for_any_top_k_are_counted_and_the_others_read(tmp_path):
    shapes = read(tmp_path, CLEAN.replace("block_m", "max_m").replace(",8,2,", ",8,-1,"))
    assert shapes.cases == EXPECTED[2:]
    (remark,) = shapes.remarks
    assert remark.endswith("whose topk is -1 (any, under expert parallelism) were passed over, 1 in all (lines 2).")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "no header line"),
        (CLEAN.replace("topk", "k"), "no header line with the column topk"),
        (CLEAN.replace("block_m", "token"), "line 1: the column token appears twice"),
        (HEADER, "has a header but no rows"),
        (CLEAN.replace("topk", "k") + CLEAN, "line 2: a row above the first header, line 4"),
        (CLEAN.replace("per_1x32", "per_Token"), "has no row in known formats"),
        (CLEAN.replace(",8,2,", ",8,-1,"), "line 2: top_k must be from 1"),
        (CLEAN.replace("block_m", "max_m").replace(",8,2,", ",8,-1,").replace(",4,1,", ",4,-1,"), "with a real topk"),
        (CLEAN.replace("block_m", "kernelName1").replace(",64", ",opus_moe1 afp8"), "line 2: kernelName1 must be"),
        (CLEAN.replace("2048", "2.048"), "line 2: model_dim is '2.048', which is ambiguous"),
        (CLEAN.replace("2048", "2,048"), "line 2: 13 cells for 12 columns"),
        (CLEAN.replace("2048", "2050"), "line 2: D must be a multiple of 32"),
        (CLEAN.replace("300", "3.5"), "line 3: token must be a whole number"),
        (CLEAN.replace("Swiglu", "Relu"), "line 2: unknown activation 'relu'"),
        (CLEAN.replace(",64", ",48"), "line 2: block_m must be one of"),
        (CLEAN.replace(",64", ',"64'), "never closed"),
        (CLEAN + "1,64,64,4,2,ActivationType.Silu\n", "line 4: q_dtype_a is empty"),
        (CLEAN.replace(",1,0,64", ",1,64"), "line 2: a field is missing, so use_g1u1 may hold another column's value"),
        (CLEAN.replace("2048", "7.17E+03"), "line 2: model_dim is '7.17E.03', which may have been rounded"),
        (CLEAN.replace("300", "#REF!"), "line 3: token must be a whole number"),
        (CLEAN.replace("300", "16777216"), "line 3: token is 16777216, beyond the limit"),
        (CLEAN.replace("2048,256,8", "65536,65536,512"), "line 2: stage1 takes 2176 GiB, beyond the limit of 1024"),
        pytest.param(CLEAN + "1,32,32,1,1\n" * 50_000, "more rows than the limit of 50,000", id="many rows"),
        pytest.param(CLEAN + "\n" * (1 << 24), "larger than the limit of 16 MiB", id="many bytes"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_what_cannot_be_read_is_located(tmp_path, data, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, data)


@pytest.mark.known_answers
def test_every_shape_of_aiters_own_tables_is_read(aiter_data):
    tables = sorted((aiter_data / "aiter-configs").glob("*.csv"))
    assert tables
    for table in tables:
        header, *rows = (line.split(",") for line in table.read_text().split())
        a8w4 = [row for row in rows if row[header.index("q_dtype_a")] == "torch.float8_e4m3fn"]
        shapes = {tuple(map(int, row[header.index("token") :][:5])) for row in a8w4}
        stages = [case for case in read_shapes(table).cases if case.formats == ("mxfp8", "mxfp4")]
        assert {(case.T, case.D, case.I, case.E, case.top_k) for case in stages} == shapes


@pytest.mark.parametrize(
    ("types", "formats"),
    [
        ("bfloat16,bfloat16,No", ("bf16", "bf16")),
        ("bfloat16,int4,per_1x32", ("bf16", "uint4.1x32")),
        ("float4_e2m1fn_x2,float4_e2m1fn_x2,per_1x32", ("mxfp4", "mxfp4")),
        ("float8_e4m3fnuz,float8_e4m3fnuz,per_1x128", ("fp8.1x128", "fp8.128x128")),
        ("int8,int8,per_Token", ("int8.row", "int8.row")),
    ],
)
def test_a_row_goes_to_the_kernels_that_take_its_formats(tmp_path, types, formats):
    shapes = read(tmp_path, CLEAN.replace(TYPES, types, 1))
    assert [case.formats for case in shapes.cases[:2]] == [formats, formats]
    assert "go only to a kernel that declares those formats, 1 in all (lines 2)" in shapes.remarks[0]

    def rows(*pairs):
        kernel = KernelInfo("k", ["block_size_m"], operand_formats=[list(pair) for pair in pairs])
        return Selection(shapes=[tmp_path / "t.csv"]).cases({"stage2": kernel})

    assert (rows(), rows(formats)) == ([EXPECTED[3]], [shapes.cases[1]])
    with pytest.raises(UsageError, match="has no row in formats that the kernel takes"):
        rows(("fp32", "fp32"))


TILES = {"4": {"BLOCK_SIZE_M": 16, "num_warps": 4, "BLOCK_SIZE_N": 64, "USE_TMA": True}, "triton_version": "3.6.0"}
TUNED = "E=4,N=256,device_name=X,dtype=fp8_w8a8,block_shape=[128, 64].json"


def read_json(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding=encoding)
    return read_tile_configs(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tuned_json_file_gives_both_products_under_each_tile_config(tmp_path, encoding):
    shapes = read_json(tmp_path, TUNED, json.dumps({**TILES, "8": {"tile_m": 16}}), encoding)
    shared = "gemm:T=4,E=4,top_k=4,a_format=fp8.1x64,w_format=fp8.128x64,block_size_m=16"
    shared += ",tile_config=BLOCK_SIZE_N:64+USE_TMA:1+num_warps:4"
    up, down = f"{shared},N=512,K=2048", f"{shared},N=2048,K=256,input_per_route=1,doweight=1"
    assert shapes.cases == [parse_case(up), parse_case(down)]
    assert shapes.remarks[1].endswith("were passed over (8).")
    assert read_json(tmp_path, TUNED.replace(".json", "_down.json"), json.dumps(TILES)).cases == [parse_case(down)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tuned.json", json.dumps(TILES), "its name must give the sizes"),
        (TUNED.replace("fp8_w8a8", "fp6"), json.dumps(TILES), "unknown dtype in its name 'fp6'"),
        (TUNED, json.dumps(TILES)[:-1], "line 1 column"),
        (TUNED, "[]", "it should hold an object"),
        (TUNED, "{}", "has no row"),
        (TUNED, '{"4": {"BLOCK_SIZE_M": 16}, "4": {"BLOCK_SIZE_M": 32}}', "the same key twice"),
        (TUNED, '{"4": {"BLOCK_SIZE_M": 16, "num_warps": null}}', "in the row 4, num_warps must be a whole number"),
        (TUNED, '{"many": {"BLOCK_SIZE_M": 16}}', "a row's key"),
        (TUNED, '{"4": {"BLOCK_SIZE_M": 24}}', "block_size_m"),
    ],
)
def test_a_bad_json_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    with pytest.raises(UsageError, match=cause):
        read_json(tmp_path, name, text)
