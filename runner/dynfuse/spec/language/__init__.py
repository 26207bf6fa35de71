"""What may be written in a spec: its sections, params, formulas and blocks."""
