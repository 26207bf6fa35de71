import re

import pytest

from dynfuse.errors import DeviceError
from dynfuse.kernels.ptx_marks import HOPPER_MARK, OVERLAP_MARK, RESIDENT_MARK
from dynfuse.runtime.compilation.ptx_edits import (
    AWAIT_PREDECESSORS,
    dynamic_shared_bytes,
    executes,
    for_cuda,
    with_marks_applied,
    without_inversions,
)
from tests.support.kernels import run_kernels, spec_of

HEAD = ".target sm_90, texmode_independent\n.address_size 64\n"
LARGE = ".shared .b8 tile[65536];\n.entry a() { ld [tile]; }\n"


def for_overlap(text, source=""):
    return for_cuda((HEAD + text).encode(), source, True)


def test_ptx_is_retargeted_for_hopper():
    ptx = f"{HEAD}{HOPPER_MARK}wgmma.fence.sync.aligned;\n".encode()
    wanted = b".target sm_90a, texmode_independent\n.address_size 64\nwgmma.fence.sync.aligned;\n"
    assert with_marks_applied(ptx, HOPPER_MARK) == wanted
    assert with_marks_applied(ptx, "") == ptx
    with pytest.raises(DeviceError, match="cannot select sm_90a"):
        with_marks_applied(b".target sm_80\n", HOPPER_MARK)


@pytest.mark.parametrize("in_entry", [True, False])
def test_an_entry_point_with_over_48_kb_gets_all_its_local_memory_from_its_launch(in_entry):
    declarations = """
        .shared .align 4 .u32 run_$_count;
        .shared .align 32 .b8 run_$_tile2[40];
        .shared .align 1024 .b8 run_$_tile[49156];
        .shared .f64 sums[2];
    """
    body = "mov.u32 %r1, run_$_tile; st.shared.u32 [run_$_tile2+4], %r1; ld [run_$_count]; ld [sums];"
    small = ".entry merge() { .shared .align 4 .b8 merge_$_tile[49152]; ld [merge_$_tile]; }"
    outside, inside = ("", declarations) if in_entry else (declarations, "")
    ptx = for_cuda(f"{HEAD}{outside}.entry run() {{ {inside} {body} }}\n{small}".encode(), "", False)
    head, run, merge = ptx.decode().split(".entry")
    assert re.findall(r"\.shared .*", head + run) == [".shared .align 1024 .b8 dynamic_shared[];"]
    assert re.findall(r"dynamic_shared\+([\d+]+)", run) == ["0", "49184+4", "49240", "49224"]
    assert ".entry" + merge == small
    assert dynamic_shared_bytes(ptx) == {"run": 49244}


def test_a_register_limit_applies_only_to_the_entry_that_asks():
    def entry(name, body, limit=b""):
        return b".entry %s()\n.reqntid 128, 1, 1%s\n{ %s }\n" % (name, limit, body)

    marks = [RESIDENT_MARK.encode() + count for count in (b"6", b"2")]
    ptx = entry(b"repack", b"") + entry(b"a", marks[0]) + entry(b"b", marks[1])
    limited = entry(b"a", marks[0], b"\n.minnctapersm 6") + entry(b"b", marks[1], b"\n.minnctapersm 2")
    assert with_marks_applied(ptx, "") == entry(b"repack", b"") + limited
    with pytest.raises(DeviceError, match=r"cannot limit a kernel's registers.*no '\.reqntid'"):
        with_marks_applied(ptx.replace(b".reqntid", b".maxntid"), "")


def test_inversions_of_words_become_subtractions():
    others = b"not.pred \t%p1, %p2; not.b16 \t%rs1, %rs2; cnot.b32 \t%r3, %r4;"
    ptx = without_inversions(b"not.b32 \t%r9, %r3;\n@%p1 not.b64 \t%rd1, %rd1;\n" + others)
    assert ptx == b"sub.s32 \t%r9, -1, %r3;\n@%p1 sub.s64 \t%rd1, -1, %rd1;\n" + others


def test_a_launchs_offsets_become_zero():
    ptx = for_cuda(b".target sm_80\n.entry a() { mov.b32 %r1, %envreg3; }\0", "", False)
    assert ptx.endswith(b"%r1, 0; }")


@pytest.mark.parametrize(
    ("ptx", "cause"),
    [
        (HEAD + "mov.b32 %r1, %envreg6;", "size of its launch"),
        (LARGE, "has no '.address_size'"),
        (HEAD + LARGE + ".entry b() { ld [tile]; }", "two entry points share a variable"),
        (HEAD + ".shared .v4 .f32 tile[4096];", r"declares '\.shared \.v4"),
        (HEAD + ".entry a() { ld.global.ca.nc.u32 %r1, [%rd1]; }", "loads with ld.global.ca.nc"),
        (HEAD + ".entry a();", "has no body"),
    ],
)
def test_ptx_that_cannot_be_adapted_for_cuda_is_refused(ptx, cause):
    with pytest.raises(DeviceError, match=cause):
        for_cuda(ptx.encode(), "", True)


@pytest.mark.parametrize(
    ("body", "order"),
    [
        ("ld; { }", ["wait", "ld"]),
        ("ld; RELEASE", ["launch_dependents", "wait", "ld"]),
        ("RELEASE ld; AWAIT st;", ["launch_dependents", "ld", "wait", "st"]),
    ],
)
def test_each_entry_point_waits_once_where_it_asks_to(body, order):
    for macro, instruction in (("RELEASE", "launch_dependents"), ("AWAIT", "wait")):
        body = body.replace(macro, f"{OVERLAP_MARK}griddepcontrol.{instruction};\n")
    ptx = for_overlap(f".func f() {{ }}\n.entry a() {{ {body} }}\n.entry b() {{ }}").decode()
    assert re.findall(r"(\w+);", re.sub("//.*", "", ptx)) == [*order, "wait"]


@pytest.mark.parametrize("may_overlap", [False, True])
def test_a_wait_that_is_still_a_comment_does_not_count(may_overlap):
    ptx = f"{HEAD}.entry a() {{ {OVERLAP_MARK}griddepcontrol.wait;\n}}".encode()
    assert executes(for_cuda(ptx, OVERLAP_MARK, may_overlap), AWAIT_PREDECESSORS) == may_overlap


@pytest.mark.parametrize(("rows", "overlaps"), [(64, True), (1 << 16, False)])
def test_a_kernel_either_starts_early_or_reads_through_the_read_only_cache(rows, overlaps):
    [kernel] = run_kernels(spec_of(f"x: f32[{rows}, 64]", "y = softmax(x)"), "wgmma")
    ptx = for_overlap(".entry a() { ld.global.nc.u32 %r1, [%rd1]; }", kernel.source)
    assert (b"griddepcontrol.wait" in ptx, b"ld.global.nc" not in ptx) == (overlaps, overlaps)
