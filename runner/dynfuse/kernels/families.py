"""The list of the kernel families, by the kind of node that leads a group."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dynfuse.fusion.groups import Group
from dynfuse.ir.anchors import Attention, AttentionBackward, Contraction, Scan, Sort, Window
from dynfuse.ir.nodes import Map, Node, Reduce
from dynfuse.ir.skinny import SkinnyProducts
from dynfuse.kernels.attention.cpu import CpuAttention
from dynfuse.kernels.attention.decode_cpu import CpuDecodeAttention
from dynfuse.kernels.attention.decode_gpu import GpuDecodeAttention
from dynfuse.kernels.attention.tensor_core import TensorCoreAttention
from dynfuse.kernels.attention.tiled import TiledAttention
from dynfuse.kernels.attention_backward.cpu import CpuAttentionBackward
from dynfuse.kernels.attention_backward.tensor_core import TensorCoreAttentionBackward
from dynfuse.kernels.attention_backward.tiled import TiledAttentionBackward
from dynfuse.kernels.contraction.cpu import CpuContraction
from dynfuse.kernels.contraction.cpu_direct import CpuDirectConvolution
from dynfuse.kernels.contraction.direct import DirectConvolution
from dynfuse.kernels.contraction.matrix_vector import MatrixVectorContraction
from dynfuse.kernels.contraction.packing import seldom_reused_matrices
from dynfuse.kernels.contraction.tensor_core import TensorCoreContraction
from dynfuse.kernels.contraction.tiled import TiledContraction
from dynfuse.kernels.contraction.winograd import WinogradConvolution
from dynfuse.kernels.family import Family
from dynfuse.kernels.map.family import MapFamily
from dynfuse.kernels.map.runs import CpuRunMap
from dynfuse.kernels.map.sections import SectionedMapFamily
from dynfuse.kernels.map.stencil import StencilFamily
from dynfuse.kernels.map.transpose import CpuTranspose, GpuTranspose
from dynfuse.kernels.row.coalesced import CoalescedRowFamily
from dynfuse.kernels.row.family import RowFamily
from dynfuse.kernels.scan.family import ScanFamily
from dynfuse.kernels.skinny.batch import BatchSkinny
from dynfuse.kernels.skinny.cpu import CpuSkinny
from dynfuse.kernels.skinny.gpu import GpuSkinny
from dynfuse.kernels.sort.enumeration import EnumerationSort
from dynfuse.kernels.sort.radix import RadixSort
from dynfuse.kernels.sort.tournament import HeapSort, MergeSort
from dynfuse.kernels.window.cpu_planes import CpuPlanarWindow
from dynfuse.kernels.window.family import WindowFamily
from dynfuse.target import Target


class Families(NamedTuple):
    """For each kind of hardware, the families in order. The first that has a tiling takes the group."""

    cpu: Sequence[type[Family[Any]]]
    gpu: Sequence[type[Family[Any]]]
    #: They replace those for a GPU where it has tensor cores and the operands suit them.
    tensor_cores: Sequence[type[Family[Any]]] = ()
    #: The same for operands that only suit them as 8-bit codes.
    on_codes: Sequence[type[Family[Any]]] = ()
    #: The tensors of a group that would not repay being packed again in every run.
    not_worth_packing: Callable[[Group, Target], set[str]] = lambda group, target: set()


_FAMILIES: dict[type[Node], Families] = {
    Map: Families(
        cpu=[SectionedMapFamily, CpuTranspose, CpuRunMap, MapFamily],
        gpu=[SectionedMapFamily, GpuTranspose, StencilFamily, MapFamily],
    ),
    Reduce: Families(cpu=[CoalescedRowFamily, RowFamily], gpu=[CoalescedRowFamily, RowFamily]),
    Window: Families(cpu=[CpuPlanarWindow, WindowFamily], gpu=[WindowFamily]),
    Scan: Families(cpu=[ScanFamily], gpu=[ScanFamily]),
    Sort: Families(cpu=[HeapSort, RadixSort], gpu=[EnumerationSort, MergeSort, RadixSort]),
    SkinnyProducts: Families(cpu=[CpuSkinny], gpu=[BatchSkinny, GpuSkinny]),
    Contraction: Families(
        cpu=[CpuSkinny, WinogradConvolution, CpuDirectConvolution, MatrixVectorContraction, CpuContraction],
        gpu=[GpuSkinny, MatrixVectorContraction, TiledContraction],
        tensor_cores=[BatchSkinny, GpuSkinny, DirectConvolution, TensorCoreContraction, TiledContraction],
        on_codes=[
            GpuSkinny,
            DirectConvolution,
            MatrixVectorContraction,
            TensorCoreContraction,
            TiledContraction,
        ],
        not_worth_packing=seldom_reused_matrices,
    ),
    Attention: Families(
        cpu=[CpuDecodeAttention, CpuAttention],
        gpu=[TiledAttention],
        tensor_cores=[GpuDecodeAttention, TensorCoreAttention, TiledAttention],
    ),
    AttentionBackward: Families(
        cpu=[CpuAttentionBackward],
        gpu=[TiledAttentionBackward],
        tensor_cores=[TensorCoreAttentionBackward, TiledAttentionBackward],
    ),
}


def families_of(group: Group) -> Families:
    return _FAMILIES[type(group.anchor) if group.anchor else Reduce if group.reductions else Map]
