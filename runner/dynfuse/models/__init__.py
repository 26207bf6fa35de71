"""Language models: a checkpoint becomes a spec, and a scheduler runs prompts through it."""
