"""Attention in one kernel. The softmax is online, a tile of keys at a time, so no score is stored."""
