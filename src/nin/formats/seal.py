"""A checksum of an ONNX file, in its own metadata. It is checked without parsing the file."""

import re

import xxhash

# The file's length and its XXH3-64, which is taken with this blank in the seal's place.
BLANK = f"nin-xxh3:{0:016x}:{0:016x}"
_SEAL = re.compile(rb"nin-xxh3:([0-9a-f]{16}):([0-9a-f]{16})")


def sealed(content: bytes) -> bytes:
    """`content` has the blank as the last value of its metadata."""
    before, _, after = content.rpartition(BLANK.encode())
    return before + f"nin-xxh3:{len(content):016x}:{xxhash.xxh3_64_hexdigest(content)}".encode() + after


def is_damaged(content: bytes) -> bool:
    """A file of another length was rewritten by some tool, and one without a seal is older. Neither can be checked."""
    start = content.rfind(b"nin-xxh3:")
    seal = _SEAL.match(content, start) if start >= 0 else None
    if seal is None or int(seal[1], 16) != len(content):
        return False
    blanked = content[: seal.start()] + BLANK.encode() + content[seal.end() :]
    return xxhash.xxh3_64_hexdigest(blanked) != seal[2].decode()
