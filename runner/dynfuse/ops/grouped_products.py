"""How `gather_linear` sorts its rows into tiles that each have one matrix, which is then read once a tile.

With tiles of 2, the indices `2 0 2 2` give:

    tile       0      1      2      3
    matrix     0      2      2
    members    1 1    0 2    3 3
    rows       1      2      1      0

Shapes don't depend on data, so there are as many tiles as any indices could need. The last ones stay empty.
"""

from typing import NamedTuple

from dynfuse.ir.bounded import highest
from dynfuse.ir.builder import NodeBuilder
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import TRUE, Expr, Put, Tensor, apply, cast, index_value, lookup
from dynfuse.ir.index import Index, Indices, least
from dynfuse.ir.nodes import Combiner, axes
from dynfuse.ir.primitives import Primitive
from dynfuse.ir.sizes import minimum

#: So few rows seldom share a matrix, and sorting them would take longer than reading one twice.
_FEW_ROWS, _MATRICES_PER_ROW = 8, 4
_SKINNY_TILE, _SHORTEST_TILE, _TALLEST_TILE = 4, 8, 128


class Tiles(NamedTuple):
    #: For each tile, its matrix and how many rows it has.
    matrices: Tensor
    rows: Tensor
    #: Shaped (tiles, height): which row each is. A tile that isn't full repeats its last.
    members: Tensor
    #: For each row, its offset in `members`.
    slots: Tensor


def tile_height(rows: int, matrices: int, on_tensor_cores: bool) -> int:
    """1 if the rows aren't worth sorting. It is the same for a whole range of sizes."""
    rows, matrices = highest(rows), highest(matrices)
    if rows <= max(_FEW_ROWS, matrices // _MATRICES_PER_ROW):
        return 1
    # A tile with room for twice the mean holds all the rows of most matrices.
    wanted = -(-2 * rows // matrices)
    if wanted <= _SKINNY_TILE and not on_tensor_cores:
        return _SKINNY_TILE
    return min(max(1 << (wanted - 1).bit_length(), _SHORTEST_TILE), _TALLEST_TILE)


def sorted_into_tiles(build: NodeBuilder, chosen: Tensor, matrices: int, height: int) -> Tiles:
    """`chosen` has each row's matrix, which is in range."""
    (count,), integer = chosen.shape, DType.I32
    tiles: int = minimum(count, (count + matrices * (height - 1)) // height)
    row_bits, key_bits = highest(count - 1).bit_length(), max(highest(matrices) - 1, 1).bit_length()
    (each,) = axes(chosen.shape)
    entries = build.sort(
        (count,), 0, count, chosen.at([each]), key_bits, index_value(each, integer), row_bits
    )

    def row_of(rank: Index) -> Expr:
        return cast(entries.at([rank]) & (1 << row_bits) - 1, integer, wrap=True)

    # These two have a further element, for the end of the last matrix.
    first_ranks = build.reduce(
        Combiner.SUM,
        (matrices + 1,),
        (count,),
        integer,
        lambda matrix, row: cast(chosen.at(row) < index_value(matrix[0], integer), integer),
    )

    def rows_of(matrix: Index) -> Expr:
        return first_ranks.at([least(matrix + 1, matrices)]) - first_ranks.at([matrix])

    def tiles_of(matrix: Indices) -> Expr:
        return apply(Primitive.SHIFT_RIGHT, rows_of(*matrix) + (height - 1), height.bit_length() - 1)

    first_tiles = build.scan(Combiner.SUM, build.map((matrices + 1,), integer, tiles_of), 0, True, False)
    tile_matrices = build.reduce(
        Combiner.SUM,
        (tiles,),
        (matrices,),
        integer,
        lambda tile, matrix: cast(first_tiles.at([matrix[0] + 1]) <= index_value(tile[0], integer), integer),
    )

    def place_of(tile: Index) -> tuple[Index, Expr]:
        """Its matrix, and how many rows of that are in earlier tiles."""
        matrix = lookup(tile_matrices.at([tile]), matrices + 1)
        return matrix, (index_value(tile, integer) - first_tiles.at([matrix])) * height

    def rows_in(tile: Indices) -> Expr:
        matrix, earlier = place_of(*tile)
        return apply(Primitive.MAX, apply(Primitive.MIN, rows_of(matrix) - earlier, height), 0)

    tile_rows = build.map((tiles,), integer, rows_in)

    def member(at: Indices) -> Expr:
        matrix, earlier = place_of(at[0])
        own = apply(Primitive.MIN, index_value(at[1], integer), tile_rows.at(at[:1]) - 1)
        return row_of(lookup(first_ranks.at([matrix]) + earlier + own, count))

    def slot(rank: Indices) -> Expr:
        matrix = lookup(apply(Primitive.SHIFT_RIGHT, entries.at(rank), row_bits), matrices)
        offset = first_tiles.at([matrix]) * height + index_value(rank[0], integer) - first_ranks.at([matrix])
        return Put(offset, lookup(row_of(*rank), count), TRUE)

    members, slots = build.map((tiles, height), integer, member), build.map((count,), integer, slot)
    result = Tiles(tile_matrices, tile_rows, members, slots)
    build.materialized.update(result)
    return result
