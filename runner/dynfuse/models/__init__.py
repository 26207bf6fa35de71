"""Language models: a checkpoint becomes a spec, and a scheduler runs prompts through it."""

from pathlib import Path

SPECS = Path(__file__).parent / "specs"
