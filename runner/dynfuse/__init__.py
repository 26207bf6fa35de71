"""dynfuse: a tensor-fusion compiler driven by YAML."""
