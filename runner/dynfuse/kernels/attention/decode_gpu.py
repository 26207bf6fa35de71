"""Attention on tensor cores for a few queries, which is bound by reading the keys and values.

Warps share the queries and take different keys, which go from memory straight to their registers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from dynfuse.ir.bounded import highest
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Expr, Lookup, Symbol, index_value, plain_load
from dynfuse.ir.index import variable
from dynfuse.ir.terms import walk
from dynfuse.kernels.attention.common import AttentionFamily, only_where
from dynfuse.kernels.code import KernelCode
from dynfuse.kernels.emit.block import Block
from dynfuse.kernels.emit.lanes import ceil_div
from dynfuse.kernels.emit.matrix_instructions import ptx_type
from dynfuse.kernels.emit.operands import lanes_of
from dynfuse.kernels.emit.storage import half_helper
from dynfuse.kernels.emit.tiles import chunk_bits
from dynfuse.kernels.emit.types import LANE
from dynfuse.kernels.emit.writer import Writer

_MOST_QUERIES = 8
#: The elements in 16 bytes.
_CHUNK = 8
_FEWEST_WARPS = 4
_LEAST_KEYS_PER_SPLIT, _MOST_SPLITS = 256, 256


@dataclass(frozen=True, kw_only=True)
class DecodeTiling:
    warps: int
    #: The keys that a warp has in its registers at once.
    warp_keys: int
    split_kv: int = 1


class GpuDecodeAttention(AttentionFamily[DecodeTiling]):
    @property
    def is_preferred(self) -> bool:
        """Over whole caches, long ones with wide heads stream a little faster through local memory."""
        return self.node.offset is not None

    @property
    def _is_batch(self) -> bool:
        """With a quarter of the compute units at work, a merge costs more than a split saves."""
        return bool(4 * self.typical_heads > self.target.compute_units)

    def candidates(self) -> Iterator[DecodeTiling]:
        if highest(self.queries) > _MOST_QUERIES or self.isolates_values:
            return
        units, heads, keys = self.target.compute_units, self.typical_heads, highest(self.node.keys)
        most = min(units // heads, keys // _LEAST_KEYS_PER_SPLIT, _MOST_SPLITS)
        splits = 1 if self._is_batch else max(1, most)

        def drawbacks(tiling: DecodeTiling) -> tuple[bool, int, int, int]:
            """Large work-groups are best, if all can run at once and a half-full cache has keys for them."""
            warps, resident = tiling.warps, self._resident_warps(tiling)
            waits = warps > _FEWEST_WARPS and warps * heads * splits > resident * units
            idles = 2 * warps * tiling.warp_keys > max(keys // splits, _LEAST_KEYS_PER_SPLIT)
            return waits or idles, -resident, -warps * tiling.warp_keys, -warps

        for tiling in sorted(self._fitting(), key=drawbacks):
            yield from (replace(tiling, split_kv=each) for each in (splits, ceil_div(splits, 4)))

    def accepts(self, tiling: DecodeTiling) -> bool:
        return 1 <= tiling.split_kv <= _MOST_SPLITS and replace(tiling, split_kv=1) in self._fitting()

    def _fitting(self) -> Iterator[DecodeTiling]:
        for warps, keys in product((2,) if self.target.emulated else (16, 8, _FEWEST_WARPS), (32, 16)):
            tiling = DecodeTiling(warps=warps, warp_keys=keys)
            local_bytes = 4 * warps * highest(self.queries) * (64 * self._value_parts + 6) + 2048
            if self._resident_warps(tiling) >= warps and local_bytes <= self.target.local_memory:
                yield tiling

    @property
    def _key_parts(self) -> int:
        """Four lanes share a key, and each has this many chunks of it."""
        return ceil_div(self.node.head_dim, 4 * _CHUNK)

    @property
    def _value_parts(self) -> int:
        """Eight lanes share a value."""
        return ceil_div(self.value_dim, 8 * _CHUNK)

    def _resident_warps(self, tiling: DecodeTiling) -> int:
        """How many the registers of a compute unit hold."""
        key, value = self._key_parts, self._value_parts
        registers = tiling.warp_keys * (key + 2 * value) // 2 + 4 * key + 16 * value
        return 16 if registers <= 112 else 8 if registers <= 224 else 0

    def _chunks(self, tile_keys: int) -> Iterator[tuple[str, Expr]]:
        """A lane's share of a tile's keys and values, with zeros from the key `end` on."""
        first = variable("kv_tile", ceil_div(self.node.keys, tile_keys)) * tile_keys
        quad, in_quad, lanes = variable("quad_id", 8), variable("in_quad", 4), variable(LANE, _CHUNK)
        end, value = Symbol("end", DType.I32, frozenset()), self.value_operand(self.node.value)
        for row, part in product(range(tile_keys // 8), range(self._key_parts)):
            key = first + row * 8 + quad
            chunk = self.key.at(self.head, key, (part * 4 + in_quad) * _CHUNK + lanes)
            yield f"keys[{row}][{part}]", only_where(index_value(key, DType.I32) < end, chunk)
        for row, part in product(range(tile_keys // 4), range(self._value_parts)):
            key = first + row // 2 * 8 + in_quad * 2 + row % 2
            chunk = value.at(self.head, (part * 8 + quad) * _CHUNK + lanes, key)
            yield f"values[{row}][{part}]", only_where(index_value(key, DType.I32) < end, chunk)

    def _write_tile_loads(self, writer: Writer, tile_keys: int) -> int:
        """The hooks `find_pages`, which runs a tile ahead, and `load_tile`. Returns the number of pages."""
        chunks, indices = dict(self._chunks(tile_keys)), ["batch", "kv_tile", "quad_id", "in_quad"]
        numbers = (term.value for term in walk(chunks.values()) if isinstance(term, Lookup))
        pages = [each for each in numbers if each.dtype is DType.I32 and LANE not in each.variables]
        finding, loading = Block(writer), Block(writer, _CHUNK)
        for position, page in enumerate(pages):
            finding.add(f"pages[{position}] = {finding.value(page)};")
            loading.names[page] = f"pages[{position}]"
        for name, chunk in chunks.items():
            loading.add(f"{name} = {self._loaded(loading, chunk)};")
        writer.hook("find_pages", indices, finding.take(), extra="int *pages")
        extra = "int end, const int *pages, uint4 keys[][KEY_PARTS], uint4 values[][VALUE_PARTS]"
        writer.hook("load_tile", indices, loading.take(), extra=extra)
        return len(pages)

    def _loaded(self, block: Block, chunk: Expr) -> str:
        """A batch's caches would push all else out of the L2 cache, and be gone before the next step."""
        load, dtype = plain_load(chunk), self.node.operand_dtype
        is_run = load and load.offset.stride(LANE) == 1 and LANE not in load.mask.variables
        if self._is_batch and self.target.has_ptx and load and is_run and load.tensor.dtype is dtype:
            (start, is_aligned), pointer = block.vector_start(load.offset), block.writer.argument(load.tensor)
            if is_aligned:
                return f"load_in_passing({pointer} + {start}, {block.value(load.mask)})"
        return f"as_uint4({chunk_bits(block, chunk, dtype)})"

    def releases_successors(self, splits: int) -> bool:
        """Always, so that the product after it keeps the memory busy while its last warps end."""
        return True

    def write(self, writer: Writer, tiling: DecodeTiling) -> KernelCode:
        dtype, query = self.node.operand_dtype, variable("query", _MOST_QUERIES)
        block, chunks = Block(writer, _CHUNK), 4 * self._key_parts
        bits = chunk_bits(block, self.query.at(self.head, query, lanes_of("chunk", chunks, _CHUNK)), dtype)
        block.add(f"return as_uint4({bits});")
        writer.hook("load_query", ["batch", "query", "chunk"], block.take(), returns="uint4")
        pages = self._write_tile_loads(writer, tiling.warp_keys)
        self.write_score(writer, query, tiling.warp_keys)
        defines = self.defines(writer) | {
            "WARPS": tiling.warps,
            "KEY_PARTS": self._key_parts,
            "VALUE_PARTS": self._value_parts,
            "PAGES": max(pages, 1),
            "VALUE_DIM": self.value_dim,
        }
        return self.finish(
            writer,
            "attention/decode_gpu.cl",
            f"decode mma, {tiling.warps} warps of",
            tile=(highest(self.queries), tiling.warp_keys, self.value_dim),
            width=1,
            threads=32 * tiling.warps,
            splits=tiling.split_kv,
            defines=defines,
            takes_turns=True,
            type=ptx_type(dtype),
            narrow=half_helper(writer, "narrow", dtype, 4),
            resident_groups=self._resident_warps(tiling) // tiling.warps,
        )
