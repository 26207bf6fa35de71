"""Two small loops whose results are exact."""

#: It has a state that is updated in place, two that trade places, and a write that fails after step 64.
COUNTER = {
    "steps": {"count": 64, "until": "done"},
    "tensors": {
        "last": {"shape": [], "dtype": "i32"},
        "n": {"shape": [], "dtype": "i32", "next": "after"},
        "log": {"shape": [64], "dtype": "i32", "next": "written"},
        "parity": {"shape": [], "dtype": "i32", "next": "spare"},
        "spare": {"dtype": "i32", "data": {"values": 1}, "memory": "auxiliary", "next": "parity"},
        "after": {"record": True},
        "doubled": {},
    },
    "operators": [
        "after = n + 1",
        "written = update(log, after[None], n)",
        "doubled = 2 * after",
        "done = after == last",
    ],
}

#: A prompt and then single tokens, each the sum of all that came before it.
READER = {
    "params": {"length": None},
    "buckets": {"length": [4, 8]},
    "steps": 3,
    "tensors": {
        "tokens": {"shape": ["$length"], "dtype": "i32", "next": "token"},
        "position": {"shape": [], "dtype": "i64", "next": "next_position"},
        "cache": {"shape": [32], "dtype": "i32", "memory": "auxiliary", "next": "written"},
        "token": {"record": True},
        "echo": {"shape": ["$length"]},
    },
    "operators": [
        "count = size(tokens, axis=0)",
        "written = update(cache, tokens, position, count)",
        "token = sum(written, keepdims=true)",
        "next_position = position + count",
        "echo = 2 * tokens",
    ],
}


def counted(start, end):
    """What COUNTER returns for the steps after `start`, up to `end`."""
    return {
        "after": list(range(start + 1, end + 1)),
        "doubled": 2 * end,
        "n": end,
        "log": [*range(1, end + 1), *[0] * (64 - end)],
        "parity": end % 2,
    }


def as_lists(results):
    return {name: array.tolist() for name, array in results.items()}
