"""A tokenizer that needs no download."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256


def save_byte_tokenizer(path="tokenizer.json"):
    """A token's id is its byte in UTF-8, and `END` is a special token."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    # A byte-level vocabulary spells the bytes that have no sign with the characters from 256 on.
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(path))
    return Path(path)
