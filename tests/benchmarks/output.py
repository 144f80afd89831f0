"""Reading what the benchmarks print."""

import re


def numbers(pattern, output):
    """The groups of each match, as numbers. A # in the pattern is a group for one."""
    matches = re.finditer(pattern.replace("#", r"(\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)"), output)
    return [[float(text.replace(",", "")) for text in match.groups()] for match in matches]


def table(output):
    """The rows of a Markdown table, by their first cell and then by column."""
    header, _, *rows = (line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|"))
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}
