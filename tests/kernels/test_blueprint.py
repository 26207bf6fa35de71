"""Kernels share their code only if they compute the same."""

from dataclasses import replace

from dynfuse.fusion.passes import fuse_graph
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import constant
from dynfuse.kernels.blueprint import Blueprint
from dynfuse.target import TargetName, typical_target
from tests.support.kernels import spec_of

TARGET = typical_target(TargetName.CPU)


def hash_of(declarations, formula, **fields):
    """With `fields` replaced in its anchor."""
    (group,) = fuse_graph(spec_of(declarations, formula).graph, TARGET, True)
    group = replace(group, anchor=replace(group.anchor, **fields))
    return Blueprint(group, TARGET, frozenset(), tf32=False).code_hash


def test_an_attentions_limit_is_not_taken_for_its_offset():
    attention, three = ("q: f32[1, 2, 32, 16]", "y = attention(q, q, q)"), constant(3, DType.I32)
    hashes = {hash_of(*attention), hash_of(*attention, key_limit=three), hash_of(*attention, offset=three)}
    assert len(hashes) == 3


def test_the_axes_that_choose_winograds_method_count():
    convolution = "x: f32[1, 8, 8, 32]; w: f32[32, 3, 3, 32]", "y = conv2d(x, w)"
    assert hash_of(*convolution) != hash_of(*convolution, k_axes=())


def test_users_names_do_not_count():
    assert hash_of("a: f32[32, 32]", "y = a @ a") == hash_of("b: f32[32, 32]", "y = b @ b")
