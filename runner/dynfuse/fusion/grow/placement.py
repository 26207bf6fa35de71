"""Legality: where in a group's domain a node's elements are computed.

A member's position is an index, over ROW and COLUMN, into its iteration space: its output, followed for a
reduction by the reduced axes. Positions are one to one, and a member reads another only at the element
that the same point of the domain computes. That is what lets the value stay in a register.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dynfuse.fusion.groups import COLUMN, ROW
from dynfuse.fusion.reasons import Reason
from dynfuse.ir.digits import invert
from dynfuse.ir.dtypes import Shape
from dynfuse.ir.expr import TRUE, Load, statement_count
from dynfuse.ir.index import Index, substitute, unflatten, variable
from dynfuse.ir.nodes import Anchor, Node, Reduce, SideResult, axis_names


def _reduced_shape(node: Node) -> Shape:
    return node.extents if isinstance(node, Reduce) else ()


def _iterations(node: Node) -> int:
    return node.output.size * math.prod(_reduced_shape(node))


def indices_at(node: Node, position: Index) -> dict[str, Index]:
    """The value of each of a node's variables at a position in its iteration space."""
    shape, reduced = node.output.shape, _reduced_shape(node)
    names = axis_names(len(shape)) + axis_names(len(reduced), "r")
    return dict(zip(names, unflatten(position, shape + reduced), strict=True))


def _solve(node: Node, load: Load, offset: Index, spare: Index | None = None) -> Index | None:
    """The position at which `load`, in `node`, reads `offset`."""
    extent = _iterations(node)
    read = substitute(load.offset, indices_at(node, variable("position", extent)))
    covers = load.mask is TRUE and read.high + 1 == load.tensor.size and read.variables <= {"position"}
    return invert(read, extent, offset, spare) if covers else None


@dataclass(frozen=True)
class Member:
    node: Node
    position: Index
    #: The side result that it is, or is the epilogue of. ROW then runs over that result.
    side_result: SideResult | None = None

    @property
    def offset(self) -> Index:
        """Of the output element."""
        return self.position // math.prod(_reduced_shape(self.node))

    def offset_read(self, load: Load) -> Index:
        return substitute(load.offset, indices_at(self.node, self.position))


@dataclass
class Domain:
    """The members of a group, placed. The first is the seed, which gives the domain its shape."""

    rows: int
    columns: int
    members: dict[str, Member] = field(default_factory=dict)
    #: For each tensor that members read, their loads of it.
    reads: dict[str, list[tuple[Member, Load]]] = field(default_factory=dict)
    #: Roughly how long the members' source is.
    statements: int = 0

    @classmethod
    def around(cls, seed: Node) -> "Domain":
        rows, columns = seed.output.size, math.prod(_reduced_shape(seed))
        domain = cls(rows, columns)
        domain.add(Member(seed, variable(ROW, rows) * columns + variable(COLUMN, columns)))
        return domain

    @property
    def seed(self) -> Node:
        return next(iter(self.members.values())).node

    def add(self, member: Member) -> None:
        self.members[member.node.output.name] = member
        self.statements += statement_count(*member.node.expressions)
        if not isinstance(member.node, Anchor):
            for load in member.node.loads:
                self.reads.setdefault(load.tensor.name, []).append((member, load))

    def in_rows_of(self, columns: int) -> "Domain":
        """A domain of one column, folded so that reductions can join it."""
        folded = Domain(self.rows // columns, columns)
        element = {ROW: variable(ROW, folded.rows) * columns + variable(COLUMN, columns)}
        for member in self.members.values():
            folded.add(replace(member, position=substitute(member.position, element)))
        return folded

    def place(self, node: Node) -> Member | Reason:
        """The node as a member, or the reason that it can't be one."""
        if isinstance(node, SideResult):
            return Member(node, variable(ROW, node.output.size), node)
        producers = filter(None, (self.members.get(load.tensor.name) for load in node.loads))
        side_result, *others = {each.side_result for each in producers} or {None}
        if others:
            return Reason.SEVERAL_RESULTS
        rows = side_result.output.size if side_result else self.rows
        if isinstance(node, Reduce):
            if (node.output.size, _iterations(node)) != (rows, rows * self.columns):
                return Reason.OTHER_ROWS
        elif node.output.size not in (rows, rows * self.columns):
            return Reason.OTHER_SIZE
        for position in self._positions(node):
            if position is not None and self._is_in_place(member := Member(node, position, side_result)):
                return member
        return Reason.OTHER_POSITIONS

    def _positions(self, node: Node) -> Iterator[Index | None]:
        """Candidates: one from each link to a member, as its consumer, its producer or its sibling."""
        size, column = _iterations(node), variable(COLUMN, self.columns)
        for load in node.loads:
            if producer := self.members.get(load.tensor.name):
                yield _solve(node, load, producer.offset, None if size == load.tensor.size else column)
        for offset in (*self._whole_reads(node.output.name), *self._reads_by_row(node)):
            yield offset * self.columns + column if isinstance(node, Reduce) else offset
        for load in node.loads:
            if load.tensor.size == size:
                for offset in self._whole_reads(load.tensor.name):
                    yield _solve(node, load, offset)

    def _whole_reads(self, name: str) -> Iterator[Index]:
        """The offsets of members' loads that read each element of a tensor exactly once."""
        for member, load in self.reads.get(name, []):
            offset = member.offset_read(load)
            if _solve(member.node, load, offset) is not None:
                yield offset

    def _reads_by_row(self, node: Node) -> Iterator[Index]:
        """The offsets of members' loads that give each row its own element of a node's tensor."""
        for member, load in self.reads.get(node.output.name, []) if node.output.size == self.rows else ():
            offset = member.offset_read(load)
            is_by_row = load.mask is TRUE and offset.variables == {ROW} and offset.high + 1 == self.rows
            if is_by_row and invert(offset, self.rows, offset) is not None:
                yield offset

    def _is_in_place(self, member: Member) -> bool:
        output = member.node.output
        if output.size == self.rows and COLUMN in member.offset.variables:
            return False
        links = [
            (member, load, self.members[load.tensor.name])
            for load in member.node.loads
            if load.tensor.name in self.members
        ]
        links += [(reader, load, member) for reader, load in self.reads.get(output.name, [])]
        return all(reader.offset_read(load) is writer.offset for reader, load, writer in links)
