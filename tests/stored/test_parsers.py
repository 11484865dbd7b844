"""Whatever a parser is given, it ends with a value or with a clear error. The examples are the same on every run."""

import json
import os
import re
import zipfile
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moeverify.aiter.contents import contents_of
from moeverify.aiter.findings import check_rows
from moeverify.aiter.rows import read_rows
from moeverify.aiter.shapes import read_shapes
from moeverify.child.given import read_capture
from moeverify.compare.changes import compared
from moeverify.errors import UsageError
from moeverify.nightly.ledger import read_ledger
from moeverify.ops import op_names, parse_case
from moeverify.project.regressions import read_regressions
from moeverify.records.bundle import Bundle
from moeverify.records.calibration import load_calibration
from moeverify.records.folder import load_run
from moeverify.records.merging import merged
from moeverify.reports.changes import comparison_lines
from moeverify.reports.csv_files import builds_csv, results_csv
from moeverify.reports.html import html
from moeverify.reports.junit import junit
from moeverify.reports.loading import load_report
from moeverify.reports.markdown import markdown
from moeverify.suites import suite_cases
from moeverify_kernels.opus_plans import opus_plan
from moeverify_kernels.tuned import TableError, read_table

V1 = Path(__file__).parent / "v1"
PLANS = ("opus_moe1_afp8_wfp4_bf16_t64x256_gs_qgb4_fp8", "opus_moe2_afp8_wfp4_fp8_t64x256x256_sbm64_rbn3072")
AITER_TABLE = f"""gfx,cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,\
doweight_stage1,block_m,ksplit,us1,kernelName1,err1,us2,kernelName2,err2,us,run_1stage,tflops,bw
gfx950,256,128,1024,512,8,2,ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float4_e2m1fn_x2,\
QuantType.per_1x32,1,0,64,0,11.875,{PLANS[0]},1.2%,8.125,{PLANS[1]},0.0%,20.0,0,40.27,648.81
"""
WORDS = ("", "0", "-1", "1e999", "nan", "inf", "1.5", "9" * 30, "9" * 5000, "\u0663", "\u00b2", "none", "\0", "\ud800")
MARKS = (*",;=:%#\"'\\[]{}\t\r\n ", "[" * 2000)
VALUES = (
    None,
    True,
    0,
    -1,
    10**30,
    10**400,
    1e308,
    float("nan"),
    "",
    "?",
    "\ud800",
    [],
    [[]],
    ["?"],
    [0],
    {},
    {"?": {}},
)
DELETED = object()
FAILURES = load_run(V1 / "night").failures


def seeded(examples):
    """MOEVERIFY_TEST_EFFORT multiplies the number of examples."""
    return settings(
        max_examples=examples * int(os.environ.get("MOEVERIFY_TEST_EFFORT", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def mistyped(draw, text):
    """With a few of its words or marks replaced, lost or doubled."""
    pieces = re.findall(r"[A-Za-z.]+|\d+|.", text, re.DOTALL)
    others = st.sampled_from([*WORDS, *MARKS]) | st.sampled_from(pieces) | st.text(max_size=3)
    for _ in range(draw(st.integers(1, 3))):
        index = draw(st.integers(0, len(pieces) - 1))
        pieces[index] = draw(others) + pieces[index] * draw(st.booleans())
    return "".join(pieces)


def places(value, keys=()):
    """Of a list, the first item stands for all."""
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, item in inner:
        yield (*keys, key)
        yield from places(item, (*keys, key))


def altered(text, place, value):
    stored = json.loads(text)
    holder = reduce(getitem, place[:-1], stored)
    if value is DELETED:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return json.dumps(stored)


def damaged(text):
    """JSON in which one value is another, or is gone."""
    where = st.sampled_from(list(places(json.loads(text))))
    return st.builds(altered, st.just(text), where, st.sampled_from([*VALUES, DELETED]))


def save(path, text):
    path.write_bytes(text.encode(errors="surrogatepass"))
    return path


@seeded(400)
@given(st.sampled_from([case.id for op in op_names() for case in suite_cases("smoke", op)]).flatmap(mistyped))
def test_a_case_id(text):
    try:
        case = parse_case(text)
    except UsageError:
        return
    assert parse_case(case.id) == case
    assert case.cost().operand_bytes >= 0


@seeded(200)
@given(st.sampled_from(PLANS).flatmap(mistyped))
def test_a_plan_name(text):
    try:
        plan = opus_plan(text)
    except ValueError as error:
        complaint = str(error)
        assert "Opus" in complaint or repr(text) in complaint or text in complaint
    else:
        assert opus_plan(plan.name) == plan


@seeded(300)
@given(text=mistyped(AITER_TABLE))
def test_one_of_aiters_tables(tmp_path, text):
    path = save(tmp_path / "table.csv", text)
    with suppress(UsageError):
        rows = read_rows(path)
        assert all(str(path) in str(line) for line in check_rows(rows))
        list(contents_of(path, rows))
        read_shapes(path)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("tuned.csv", read_table),
        ("moeverify-regressions.txt", read_regressions),
        ("moeverify-known-failures.toml", lambda path: [e.covers(r) for e in read_ledger(path) for r in FAILURES]),
    ],
)
@seeded(200)
@given(data=st.data())
def test_a_text_file_of_ours(tmp_path, name, read, data):
    path, complaint = save(tmp_path / name, data.draw(mistyped((V1 / name).read_text()))), name
    try:
        read(path)
    except (UsageError, TableError) as error:
        complaint = str(error)
    assert name in complaint


def open_run(folder):
    report, sound = load_report([folder], [], "report"), load_run(V1 / folder.name)
    for form in (html, markdown, junit, results_csv, builds_csv):
        form(report)
    comparison_lines(compared(sound, report.run))
    merged([sound, report.run], "merge")


def open_bundle(folder):
    bundle = Bundle.open(folder)
    bundle.check_files()
    if bundle.manifest.capture:
        read_capture(bundle, "cpu").given()


OPENERS = {
    **{f"{run}/{name}": open_run for run in ("night", "compiled", "timed") for name in ("run.json", "results.jsonl")},
    "night/night.json": open_run,
    "bundle/bundle.json": open_bundle,
    "capture/bundle.json": open_bundle,
    "calibration.json": lambda folder: load_calibration(folder / "calibration.json").shortfalls,
}


def split(name):
    """The part to damage, and the rest. Of results, that is the longest line."""
    text = (V1 / name).read_text()
    part = max(text.splitlines(), key=len) if name.endswith("jsonl") else text
    return part, text.replace(part, "")


@pytest.mark.parametrize("name", OPENERS)
@seeded(30)
@given(data=st.data())
def test_a_json_file_of_ours(stored, name, data):
    part, rest = split(name)
    save(stored / name, f"{data.draw(damaged(part) | mistyped(part))}\n{rest}")
    before = set(stored.parent.rglob("*"))
    with suppress(UsageError):
        OPENERS[name]((stored / name).parent)
    assert set(stored.parent.rglob("*")) == before


@seeded(200)
@given(data=st.data())
def test_a_zipped_bundle(tmp_path, data):
    with zipfile.ZipFile(path := tmp_path / "bundle.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for part in sorted((V1 / "capture").iterdir()):
            archive.writestr(zipfile.ZipInfo(f"../{part.name}"), part.read_bytes(), zipfile.ZIP_DEFLATED)
    whole = bytearray(path.read_bytes())
    index = data.draw(st.integers(0, len(whole) - 1))
    whole[index : data.draw(st.sampled_from([index + 1, None]))] = data.draw(st.binary(max_size=1))
    path.write_bytes(whole)
    with suppress(UsageError):
        open_bundle(path)
        assert Bundle.open(path).manifest == Bundle.open(V1 / "capture").manifest
    assert list(tmp_path.iterdir()) == [path]
