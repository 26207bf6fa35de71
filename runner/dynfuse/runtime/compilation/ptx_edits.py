"""Every edit of the PTX that NVIDIA's OpenCL compiler makes. One that can't be made raises a DeviceError."""

import re
from typing import NamedTuple

from dynfuse.errors import DeviceError
from dynfuse.kernels.ptx_marks import HOPPER_MARK, OVERLAP_MARK, RESIDENT_MARK

#: Edited PTX is cached, so this changes whenever an edit does.
REVISION = "2"
AWAIT_PREDECESSORS = b"griddepcontrol.wait"
RELEASE_SUCCESSORS = b"griddepcontrol.launch_dependents"
_NON_COHERENT_LOAD = b"ld.global.nc"
_OVERLAP = OVERLAP_MARK.encode()
#: The assembler refuses an entry point that declares more, except for a few targets such as sm_90a.
_MOST_STATIC_BYTES = 48 << 10
_DYNAMIC_ARRAY = b"dynamic_shared"
#: A comment, followed by an entry point's name and the bytes that each of its launches must ask for.
_DYNAMIC_MARK = b"//dynamic "
_IDENTIFIER = re.compile(rb"[\w$%]+")
_SHARED_DECLARATION = re.compile(rb"(?<!\S)(?:\.(?:visible|weak)\s+)?\.shared\s[^;]*;")
_SHARED_VARIABLE = re.compile(
    rb"\.shared\s+(?:\.align\s+(?P<alignment>\d+)\s+)?\.[bfsu](?P<bits>\d+)\s+"
    rb"(?P<name>[\w$%]+)\s*(?:\[(?P<count>\d+)\])?\s*;"
)


class _SharedVariable(NamedTuple):
    name: bytes
    alignment: int
    nbytes: int
    declaration: bytes


def with_marks_applied(ptx: bytes, source: str) -> bytes:
    """Add what OpenCL C can't say. Both launchers need these edits."""
    if HOPPER_MARK in source:
        ptx = _for_hopper(ptx).replace(HOPPER_MARK.encode(), b"")
    head, *entries = ptx.split(b".entry")
    return b".entry".join([head, *map(_with_register_limit, entries)])


def without_inversions(ptx: bytes) -> bytes:
    """Write `~x` as `-1 - x`. After a branch on `x == 5`, ptxas 12.8 to 13.0 assemble `~x & y` as `5 & y`.

    The compiler makes inversions of its own, as of `(x + 1) % 2`, so no way of writing the source is safe.
    """
    return re.sub(rb"\bnot\.b(32|64)(\s+[^,;]+),", rb"sub.s\1\2, -1,", ptx)


def for_cuda(ptx: bytes, source: str, may_overlap: bool) -> bytes:
    """Adapt the result of `with_marks_applied`, so that CUDA's library can load and launch it."""
    # OpenCL passes a launch's offsets in these registers, and ours are always zero.
    ptx = re.sub(rb"%envreg[0-5]\b", b"0", ptx.rstrip(b"\0"))
    if b"%envreg" in ptx:
        raise DeviceError("a kernel asks for the size of its launch, which only OpenCL supplies")
    ptx = _with_dynamic_shared_memory(ptx)
    # Such a load may move ahead of a store, which speeds up long kernels, but also ahead of the wait for a
    # predecessor. So a program has one or the other, and gives up those loads only if its source asks to.
    if not may_overlap or (_NON_COHERENT_LOAD in ptx and OVERLAP_MARK not in source):
        return ptx
    ptx = ptx.replace(_NON_COHERENT_LOAD, b"ld.global")
    if left := re.search(rb"\bld\.global[\w.:]*\.nc\b", ptx):
        raise DeviceError(f"cannot let a kernel start early: its PTX loads with {left[0].decode()}")
    head, *entries = ptx.split(b".entry")
    return b".entry".join([head, *map(_with_wait, entries)])


def executes(ptx: bytes, instruction: bytes) -> bool:
    """Where launches can't overlap, an instruction behind OVERLAP_MARK is still a comment."""
    return ptx.count(instruction) > ptx.count(_OVERLAP + instruction)


def dynamic_shared_bytes(ptx: bytes) -> dict[str, int]:
    """By entry point, for those whose local memory `for_cuda` has left to their launches."""
    return {name.decode(): int(nbytes) for name, nbytes in re.findall(_DYNAMIC_MARK + rb"(\S+) (\d+)", ptx)}


def _with_dynamic_shared_memory(ptx: bytes) -> bytes:
    """An entry point that declares too much gets all its variables as offsets into one array of no size."""
    variables = list(map(_shared_variable, _SHARED_DECLARATION.findall(ptx)))
    offsets: dict[_SharedVariable, int] = {}
    marks = b""
    for entry in ptx.split(b".entry")[1:] if variables else ():
        words = _IDENTIFIER.findall(entry)
        layout, nbytes = _laid_out([each for each in variables if each.name in words])
        if nbytes > _MOST_STATIC_BYTES:
            if layout.keys() & offsets.keys():
                raise DeviceError("cannot use dynamic shared memory: two entry points share a variable")
            offsets |= layout
            marks += b"\n%s%s %d" % (_DYNAMIC_MARK, words[0], nbytes)
    if not offsets:
        return ptx
    for variable in offsets:
        ptx = ptx.replace(variable.declaration, b"")
    addresses = {each.name: b"%s+%d" % (_DYNAMIC_ARRAY, offset) for each, offset in offsets.items()}
    ptx = _IDENTIFIER.sub(lambda word: addresses.get(word[0], word[0]), ptx)
    alignment = max(variable.alignment for variable in offsets)
    array = b"\n.extern .shared .align %d .b8 %s[];" % (alignment, _DYNAMIC_ARRAY)
    purpose = "use dynamic shared memory"
    return _edited(ptx, rb"\.address_size\s+\d+", rb"\g<0>" + array + marks, purpose, "'.address_size'")


def _shared_variable(declaration: bytes) -> _SharedVariable:
    if not (parts := _SHARED_VARIABLE.search(declaration)):
        raise DeviceError(f"cannot count a kernel's local memory: its PTX declares '{declaration.decode()}'")
    itemsize = int(parts["bits"]) // 8
    alignment, count = int(parts["alignment"] or itemsize), int(parts["count"] or 1)
    return _SharedVariable(parts["name"], alignment, count * itemsize, declaration)


def _laid_out(variables: list[_SharedVariable]) -> tuple[dict[_SharedVariable, int], int]:
    """Their offsets, and the bytes of them all. The most strictly aligned go first, to save padding."""
    offsets, end = {}, 0
    for variable in sorted(variables, key=lambda each: -each.alignment):
        offsets[variable] = end + -end % variable.alignment
        end = offsets[variable] + variable.nbytes
    return offsets, end


def _for_hopper(ptx: bytes) -> bytes:
    """No build option selects this target."""
    return _edited(ptx, rb"\.target\s+sm_90a?\b", b".target sm_90a", "select sm_90a", "'.target sm_90'")


def _with_register_limit(entry: bytes) -> bytes:
    wanted = re.search(RESIDENT_MARK.encode() + rb"(\d+)", entry)
    if not wanted:
        return entry
    directive = rb"\g<0>\n.minnctapersm " + wanted[1]
    return _edited(entry, rb"\.reqntid.*", directive, "limit a kernel's registers", "'.reqntid'")


def _with_wait(entry: bytes) -> bytes:
    """An entry point waits for the kernels before it where its OVERLAP_MARK says, or else at once."""
    if AWAIT_PREDECESSORS in entry:
        return entry.replace(_OVERLAP, b"")
    first = [RELEASE_SUCCESSORS, AWAIT_PREDECESSORS] if _OVERLAP in entry else [AWAIT_PREDECESSORS]
    instructions = b"".join(b"\n%s;" % each for each in first)
    return _edited(entry, rb"\A[^{]*\{", rb"\g<0>" + instructions, "let a kernel start early", "body")


def _edited(ptx: bytes, pattern: bytes, replacement: bytes, purpose: str, sought: str) -> bytes:
    edited, count = re.subn(pattern, replacement, ptx)
    if not count:
        raise DeviceError(f"cannot {purpose}: the PTX from the driver's compiler has no {sought}")
    return edited
