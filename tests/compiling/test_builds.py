import shlex
from contextlib import closing

import psutil
import pytest
from tasks import call

from moeverify.architectures import ARCHITECTURES
from moeverify.compile.builder import Builder
from moeverify.compile.launches import occupancy
from moeverify.machine.triton_install import triton_version
from moeverify.outcome import Status
from moeverify.records.build import Flag
from moeverify.records.folder import load_run


@pytest.mark.parametrize(
    ("arch", "instruction", "sizes"),
    [
        ("gfx942", "v_mfma_f32_32x32x8_bf16", [False, True]),
        ("gfx950", "v_mfma_f32_32x32x16_bf16", [False, True]),
        ("gfx1250", "v_wmma_f32_16x16x32_bf16", [False, True]),
        ("sm_90", "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16", [False]),
    ],
)
def test_a_launch_is_built_for_the_architecture(build, arch, instruction, sizes):
    if arch == "gfx1250" and triton_version().startswith("3.6."):
        pytest.skip("Triton 3.6 does not use this architecture's matrix instructions")
    result = build("building:tiled", arch)
    assert (result.status, result.label, result.accuracy) == (Status.PASSED, (arch, arch, "compiled"), None)
    assert [found.over_2gib for found in result.builds] == sizes
    for found in result.builds:
        assert (found.name, found.config, list(found.matrix_instructions)) == ("product", "DEPTH=32", [instruction])
        assert (found.spills, found.scratch, found.flags) == (0, 0, [])
        assert 0 < found.lds < found.lds_limit == ARCHITECTURES[arch].lds
        assert min(found.registers, found.occupancy) > 0


def test_each_declared_config_is_built_and_one_beyond_lds_fails(build):
    result = build("building:one_config_too_large")
    assert result.status is Status.ERROR
    assert "bytes of LDS, but gfx942 allows 65536\nwith DEPTH=1024" in result.message
    flags = {found.declared_config: found.flags for found in result.builds}
    assert flags == {'{"DEPTH": 1024}': [Flag.OVER_LDS], '{"DEPTH": 32}': []}


def test_an_autotuner_needs_one_config_that_fits(build):
    result = build("building:tunes")
    flags = {found.config.partition(",")[0]: found.flags for found in result.builds if found.is_autotuned}
    assert flags == {"DEPTH=1024": [Flag.OVER_LDS], "DEPTH=8": [Flag.FAILED], "DEPTH=32": []}
    assert result.status is Status.PASSED
    in_vain = build("building:tunes_in_vain")
    assert (in_vain.status, "bytes of LDS" in in_vain.message) == (Status.ERROR, True)


def test_a_launcher_may_fall_back_to_a_tile_that_fits(build):
    result = build("building:falls_back")
    assert (result.status, [found.is_usable for found in result.builds[:2]]) == (Status.PASSED, [False, True])


def test_a_compilers_error_fails_and_names_the_launch(build):
    result = build("building:does_not_build")
    assert result.status is Status.ERROR
    assert result.message.startswith("product does not build")
    assert "power of 2" in result.builds[0].error


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_spills_and_a_product_without_matrix_instructions_are_flagged(build, arch):
    result = build("building:spills", arch)
    assert result.status is Status.PASSED
    assert result.builds[0].flags == [Flag.SPILLS, Flag.NO_MATRIX]
    assert min(result.builds[0].spills, result.builds[0].scratch) > 0
    assert f"hoard on {arch}: spills" in result.notes


def test_a_scaled_product_that_misses_the_native_instruction_is_flagged(build):
    assert build("building:widens_its_activations", "gfx950", "stage1:").builds[0].flags == [Flag.UPCAST]


def test_peaks_belong_to_a_whole_card():
    gfx942 = ARCHITECTURES["gfx942"]
    assert gfx942.product("AMD Instinct MI325X", 304).name == "MI325X"
    assert gfx942.product("AMD Instinct MI325X", 38) is None


def test_a_production_shape_has_real_routing_and_costs_no_memory(build, builder):
    result = build("building:reads_its_routing", case_id="wgrad:T=4096,E=256,top_k=6,N=7168,K=8192,gated=0")
    assert result.status is Status.PASSED, result.message
    # The output alone would take 56 GiB.
    assert psutil.Process(builder._sandbox.run(call("os:getpid"))).memory_info().rss < 2 << 30


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("building:reads_item", "needs device results on the host"),
        ("building:reads_list", "needs device results on the host"),
        ("building:reads_shape", "needs device results on the host"),
        ("plain:sound", "launches no Triton kernel"),
    ],
)
def test_what_cannot_be_compiled_is_unsupported(build, name, reason):
    result = build(name)
    assert (result.status, reason in result.message) == (Status.UNSUPPORTED, True), result.message


def test_a_kernel_is_imported_anew_for_each_architecture(build):
    for arch, answer in (("gfx942", "gfx942 304"), ("sm_90", "90 132"), ("gfx950", "gfx950 256")):
        assert f"NotImplementedError: {answer} " in build("building:asks_the_architecture", arch).message


def test_a_crash_or_a_hang_costs_one_result(build):
    with closing(Builder(timeout=1)) as hasty:
        assert build("building:aborts", using=hasty).status is Status.CRASHED
        assert build("building:hangs", using=hasty).status is Status.TIMEOUT
        assert "gfx942" in build("building:asks_the_architecture", using=hasty).message


def test_an_architecture_that_triton_lacks_is_not_the_kernels_fault(build):
    result = build("building:tiled", "gfx999")
    assert (result.status, "can build nothing for gfx999" in result.message) == (Status.INVALID, True)


@pytest.mark.parametrize(
    ("arch", "waves_by_registers", "group_waves", "lds", "expected"),
    [
        ("gfx942", 8, 4, 0, 8),
        ("gfx942", 8, 4, 40_000, 1),
        ("gfx950", 8, 4, 40_000, 4),
        ("gfx950", 3, 8, 1024, 2),
        ("sm_90", 16, 1, 0, 8),
        ("sm_90", 16, 4, 113 << 10, 2),
        ("sm_90", 16, 4, 114 << 10, 1),
    ],
)
def test_occupancy_counts_whole_workgroups(arch, waves_by_registers, group_waves, lds, expected):
    assert occupancy(ARCHITECTURES[arch], waves_by_registers, group_waves, lds) == expected


def test_the_command_writes_a_run_in_which_nothing_has_passed(moeverify, subject):
    options = ("--kernel", subject("building:one_config_too_large"), "--case=wgrad:gated=0", "-n1", "--out=out")
    command = moeverify("compile", "--arch", "gfx942", "gfx90a", *options, TRITON_INTERPRET="1")
    assert command.returncode == 1, command.stderr
    assert "FAILED: 1 error, 1 built but not run\n" in command.stdout
    assert "The LDS of gfx90a is unknown" in command.stdout
    run = load_run(moeverify.folder / "out")
    unknown, failed = run.results
    assert {(found.lds_limit, found.occupancy) for found in unknown.builds} == {(None, None)}
    assert shlex.split(failed.repro)[-7:] == ["compile", "--case", failed.case, *options[:2], "--arch", "gfx942"]
    run.results.remove(unknown)
    assert run.missing == [failed.case]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--arch gfx95", "Did you mean 'gfx950'"), ("--op wgard", "Did you mean 'wgrad'"), ("--timeout 0", "positive")],
)
def test_a_usage_error_writes_nothing(moeverify, arguments, cause):
    command = moeverify("compile", *arguments.split())
    assert (command.returncode, cause in command.stderr, list(moeverify.folder.iterdir())) == (2, True, [])
