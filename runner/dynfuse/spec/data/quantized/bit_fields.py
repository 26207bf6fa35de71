"""Takes apart bytes that hold several codes each."""

import numpy as np

from dynfuse.ir.dtypes import Array


def bit_fields(packed: Array, bits: int, run: int = 1) -> Array:
    """A flat array with a byte for each field. Each `run` of bytes gives its lowest fields, then the next."""
    flat = np.ascontiguousarray(packed).view(np.uint8).reshape(-1)
    if bits == 8:
        return flat
    if run == 1 and bits == 4:
        spread = flat.astype("<u2")
        return np.asarray((spread * 16 | spread) & 0x0F0F).view(np.uint8)
    # Each step is one long loop, and a run moves as one element. Broadcasting is several times slower.
    planes = [(flat >> shift & 2**bits - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, -1).view(np.uint8).reshape(-1)
