"""Limits far above real use, so that a runaway spec is refused rather than left to exhaust the machine."""

FILE_BYTES = 32 * 2**20
#: Scalars, lists and mappings in one document, counting each use of an alias.
VALUES = 2_000_000
#: Of lists and mappings, and of brackets in a formula.
NESTING = 100
FORMULA_CHARACTERS = 1_000_000
INCLUDES = 1000
OPERATIONS = 100_000
BLOCK_DEPTH = 32
#: Values and formula terms visited while expanding blocks.
EXPANSION_STEPS = 4_000_000
#: The items in a param's value or a folded list, and the characters that substitution may produce.
PARAM_SIZE = 100_000
#: The widest integer that a float still holds.
INTEGER_BITS = 1023
