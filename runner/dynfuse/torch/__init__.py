"""PyTorch modules as specs: `torch.compile(model, backend="dynfuse")`, and `export`.

Dynamo's graph becomes one of ATen operators (`backend`, `decompositions`). Each run of those that have
`converters` is cut out (`partition`), and becomes a spec for each range of its sizes (`segments`).
"""

from importlib.util import find_spec

from dynfuse.errors import SpecError

if not find_spec("torch"):
    raise SpecError("dynfuse.torch needs the torch extra: pip install 'dynfuse[torch]'")

from dynfuse.torch.exporting import export

__all__ = ["export"]
