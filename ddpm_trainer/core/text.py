"""Between bytes and text: finding an encoding, decoding, encoding what has no encoding, and naming by a hash."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from charset_normalizer import from_bytes

UTF8 = "utf_8"
UNICODE = (UTF8, "utf_16", "utf_32")
REPLACEMENT = "\ufffd"
"""What stands for bytes that cannot be decoded."""

# The code pages in which editors and spreadsheets save, the Western one first. Without a list, French passes for Czech.
WINDOWS_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "cp949", "big5")
# Those in which zip programs write names.
DOS_CODE_PAGES = ("cp437", "cp866", "cp932", "gb18030", "cp949", "big5")

# Other scripts have runs of such bytes, and accents come singly. Given all pages, the library reads crème as Russian.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{3}")
_BYTES_PER_STRAY_BYTE = 7  # a word or two in a code page may be mostly UTF-8 by chance


def is_utf8(content: bytes) -> bool:
    """Return whether the bytes are UTF-8, but for a few stray bytes among letters that clearly are.

    This is not left to detection, which takes valid UTF-8 with symbols in it for cp949.
    """
    valid = content.decode(errors="ignore")
    strays = len(content) - len(valid.encode())
    letters = len(valid) - len(valid.encode("ascii", errors="ignore"))
    return strays <= min(letters, len(content) // _BYTES_PER_STRAY_BYTE)


def encoding_of(content: bytes, given: str | None = None, code_pages: Sequence[str] = WINDOWS_CODE_PAGES) -> str:
    """Return the encoding of some text. The `given` one yields only to a byte order mark."""
    if not given and is_utf8(content):
        return UTF8
    candidates = code_pages if _OTHER_SCRIPT.search(content) else code_pages[:1]
    best = from_bytes(content, threshold=1, cp_isolation=[*UNICODE, *candidates], preemptive_behaviour=False).best()
    return best.encoding if best and (best.bom or not given) else given or code_pages[0]


def decode_text(content: bytes, encoding: str) -> str:
    """Return the text without any byte order mark. Every line ends in a line feed."""
    text = content.decode(encoding, errors="replace").removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encode_text(text: str) -> bytes:
    """Return UTF-8, with a question mark for each lone surrogate, such as those in a file name that is not UTF-8."""
    return text.encode(errors="replace")


def hash_of_bytes(parts: Iterable[bytes | memoryview], digits: int = 32) -> str:
    """Return the first hexadecimal digits of SHA-256. Runs store these as fingerprints, so they must never change."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:digits]


def hash_of(value: object, digits: int = 32) -> str:
    """Return such a hash of a value's repr."""
    return hash_of_bytes([ascii(value).encode()], digits)
