"""The text of captions and tables, with a word about every encoding but UTF-8."""

import numpy as np

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.core.text import REPLACEMENT, UNICODE, UTF8, decode_text, encoding_of, is_utf8
from ddpm_trainer.data.entries import Findings


def text_of(name: str, content: bytes, spec: SourceOptions, findings: Findings, code_page: str | None = None) -> str:
    """Return the text of the file `name`. Bytes that its encoding does not have are a fault, and are left out.

    A `code_page` is one that has been detected from more text than this.
    """
    encoding = encoding_of(content, spec.text_encoding or code_page)
    if encoding == UTF8 or encoding not in UNICODE:  # the others have a byte order mark
        findings.detect(text_encoding=None if content.isascii() else encoding)
    if encoding not in (UTF8, spec.text_encoding):
        advice = "" if encoding in UNICODE else "If that garbles them, give --text-encoding."
        findings.tally(f"text file(s) are not UTF-8, and are read as {encoding}", name, advice)
    elif not encoding.startswith((UTF8, "utf-8")) and not content.isascii() and is_utf8(content):
        findings.tally(f"text file(s) look like UTF-8, but are read as --text-encoding {encoding}", name)

    text = decode_text(content, encoding)
    is_damaged = REPLACEMENT in text and REPLACEMENT not in content.decode(encoding, errors="ignore")
    if not is_damaged:
        return text
    line = text.count("\n", 0, text.index(REPLACEMENT)) + 1
    reason = f"has bytes that are not {encoding.replace('_', '-')}; mend them, or give --text-encoding"
    findings.skipped.append((f"{name}, line {line}", reason))
    return text.replace(REPLACEMENT, "")


def decoded_labels(name: str, labels: np.ndarray | None, spec: SourceOptions, findings: Findings) -> np.ndarray | None:
    """Return an array of labels with text in place of bytes."""
    if labels is None or labels.dtype.kind != "S":
        return labels
    distinct, places = np.unique(labels, return_inverse=True)
    lines = b"\n".join(b" ".join(label.splitlines()) for label in distinct.tolist())
    return np.array(text_of(name, lines, spec, findings).split("\n"))[places]
