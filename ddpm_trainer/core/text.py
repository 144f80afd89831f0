"""Between bytes and text: finding an encoding, decoding, and encoding what has no encoding."""

from collections.abc import Sequence

from charset_normalizer import CharsetMatch, from_bytes
from charset_normalizer.utils import identify_sig_or_bom

UTF8 = "utf_8"
REPLACEMENT = "\ufffd"
"""What stands for bytes that cannot be decoded."""

# The code pages in which editors and spreadsheets save. With no such list, French is taken for Czech.
WINDOWS_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "cp949", "big5")
# Those in which zip programs write names.
DOS_CODE_PAGES = ("cp437", "cp866", "cp932", "gb18030", "cp949", "big5")

# In charset-normalizer's measure of how garbled a text looks. It finds "crème" no better than "crиme".
_MOST_CHAOS = 1.0
_HEAD_START = 0.7

# Text in a code page has some letters of UTF-8 by chance, and a very short text may have little else.
_LETTERS_PER_STRAY_BYTE = 4
_BYTES_PER_STRAY_BYTE = 7


def marked_encoding(content: bytes) -> str | None:
    """Return the encoding that a byte order mark declares, if there is one."""
    return identify_sig_or_bom(content)[0]


def is_utf8(content: bytes, *, allow_strays: bool = False) -> bool:
    """Return whether the bytes are UTF-8. `allow_strays` accepts a few faults among letters that are clearly UTF-8.

    This is not left to detection, which takes valid UTF-8 with symbols in it for cp1251 or cp949.
    """
    valid = content.decode(errors="ignore")
    strays = len(content) - len(valid.encode())
    if not strays or not allow_strays:
        return not strays
    letters = sum(not character.isascii() for character in valid)
    most_strays = min(1 + letters // _LETTERS_PER_STRAY_BYTE, len(content) // _BYTES_PER_STRAY_BYTE)
    return letters > 0 and strays <= most_strays


def guess_encoding(content: bytes, candidates: Sequence[str] = WINDOWS_CODE_PAGES) -> str:
    """Return the likeliest code page of text that is not UTF-8. The first candidate wins unless it is clearly worse."""
    usual = candidates[0]

    def chaos(match: CharsetMatch) -> float:
        return match.chaos - (_HEAD_START if usual in match.could_be_from_charset else 0)

    matches = from_bytes(content, threshold=_MOST_CHAOS, cp_isolation=list(candidates), preemptive_behaviour=False)
    best = min(matches, key=chaos, default=None)
    return usual if best is None or usual in best.could_be_from_charset else best.encoding


def decode_text(content: bytes, encoding: str) -> str:
    """Return the text without any byte order mark. Every line ends in a line feed."""
    text = content.decode(encoding, errors="replace").removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encode_text(text: str) -> bytes:
    """Return UTF-8, with a question mark for each lone surrogate, such as those in a file name that is not UTF-8."""
    return text.encode(errors="replace")
