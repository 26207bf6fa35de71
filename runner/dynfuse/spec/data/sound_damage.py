"""Refuses sound files of which libsndfile would read a part, and call that the whole."""

import re
from pathlib import Path
from typing import IO, Literal

from dynfuse.errors import SpecError

CONVERT_IT = "convert it, as with 'ffmpeg -i FILE whole.wav'"

#: What programs claim as the size of the data when they write to a pipe, and so cannot know it.
_UNKNOWN_SIZES = (range(0x7FFF0000, 0x80000001), range(0xFFFF0000, 0x100000000))
_CHUNK_NAME = re.compile(rb"(?!data|RIFF|RF64)[ -~]{4}")
#: Titles and the like, which taggers append to a file of any format.
_ID3V1_BYTES = 128
_TAGS = (b"APETAGEX", b"LYRICSBEGIN")
_OGG_HEADER_BYTES = 27
_OGG_STARTS_A_STREAM = 2

_ByteOrder = Literal["big", "little"]


def check_wav(path: Path, frames: int) -> None:
    """The data must have the size that the header says. `frames` is what libsndfile makes of it."""
    end = path.stat().st_size
    with path.open("rb") as file:
        order: _ByteOrder = "big" if file.read(12).startswith(b"RIFX") else "little"
        size = _find_data(file, order)
        there = end - file.tell()
        if (size == 0 and frames) or (size > there and any(size in sizes for sizes in _UNKNOWN_SIZES)):
            return
        if size > there:
            raise SpecError(f"it is cut off: {there:,} of its {size:,} bytes of data are there")
        # Not every program pads a chunk of odd size.
        stop = file.tell() + size
        if not any(_are_chunks(file, start, end, order) for start in {stop, stop + size % 2}):
            raise SpecError(
                f"its header counts {size:,} bytes of data, but {there - size:,} more follow;"
                " if they are sound, repair it, as with 'sox --ignore-length FILE whole.wav'"
            )


def _find_data(file: IO[bytes], order: _ByteOrder) -> int:
    """Leaves the file at the start of the samples, and returns their size."""
    long_size = None
    while len(header := file.read(8)) == 8:
        name, size, start = header[:4], int.from_bytes(header[4:], order), file.tell()
        if name == b"data":
            return size if long_size is None else long_size
        if name == b"ds64":
            long_size = int.from_bytes(file.read(16)[8:], order)
        file.seek(start + size + size % 2)
    raise SpecError(f"its header is damaged; {CONVERT_IT}")


def _are_chunks(file: IO[bytes], start: int, end: int, order: _ByteOrder) -> bool:
    """Whether the rest of the file is chunks of metadata, rather than samples."""
    while start < end:
        file.seek(start)
        header = file.read(8)
        if header.startswith(b"TAG") and end - start == _ID3V1_BYTES:
            return True
        size = int.from_bytes(header[4:], order)
        if not _CHUNK_NAME.match(header) or start + 8 + size > end:
            return False
        start += 8 + size + size % 2
    return True


def check_ogg(content: bytes) -> None:
    """It must end with a whole page. Its length is taken from the last of those."""
    position = streams = 0
    while content.startswith(b"OggS", position) and (table := position + _OGG_HEADER_BYTES) <= len(content):
        streams += bool(content[position + 5] & _OGG_STARTS_A_STREAM)
        segments = content[table - 1]
        position = table + segments + sum(content[table : table + segments])
    if not _without_tags(content) <= position <= len(content):
        raise SpecError("it is cut off or damaged: one of its pages is not whole")
    if streams > 1:
        raise SpecError(f"it holds {streams} streams; {CONVERT_IT}")


def states_length(mp3: bytes) -> bool:
    """Without this header in its first frame, an MP3 file's length is only estimated."""
    return bool(re.search(rb"\xff[\xe0-\xff].{11,36}(Xing|Info)\0\0\0", mp3, re.DOTALL))


def check_rest(content: bytes, position: int) -> None:
    """The decoder has stopped at `position`, on reaching the length that it was told or that it estimated."""
    if content[position : _without_tags(content)].strip(b"\0"):
        raise SpecError(
            f"its header gives no length, or too short a one: decoding ends after {position:,} of its"
            f" {len(content):,} bytes; {CONVERT_IT}"
        )


def _without_tags(content: bytes) -> int:
    """Where the sound ends."""
    end = len(content) - _ID3V1_BYTES if content[-_ID3V1_BYTES:].startswith(b"TAG") else len(content)
    return min([end, *(start for tag in _TAGS if (start := content.find(tag)) > 0)])
