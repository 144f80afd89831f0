"""Write docs/reference.md from the settings: `python scripts/write_reference.py`. A test fails while it is stale."""

import re
from pathlib import Path

from ddpm_trainer.cli.help import Command, form, meaning
from ddpm_trainer.cli.main import COMMANDS, module_of
from ddpm_trainer.config.given import KEYWORDS
from ddpm_trainer.config.section import FIXED

PAGE = Path(__file__).parents[1] / "docs/reference.md"

_OPENING = """\
# Reference

This page has every command and flag, as `--help-all` prints them. `scripts/write_reference.py` writes it from the
settings. The commands are {commands}.

A flag of `train` is also a key of a [config file](training.md#settings). A *fixed* one cannot change when a run
resumes. The last column also names the class of [the Python API](library.md) that takes it as a keyword.

| Word | Meaning |
|---|---|
| Step | One optimizer update, on `--batch-size` images. |
| Milestone | A step at which the run is validated, saved as `model-N.pt` and sampled as `sample-N.png`. |
| Length | How long a run is, in steps, epochs or minutes. |
| Launch | One command that advances a run. A run may take many launches. |
| EMA | The exponential moving average of the weights, from which images are sampled. |
| Held-out images | The validation set, which is never trained on. |
"""


def reference() -> str:
    opening = _OPENING.format(commands=", ".join(f"[`{name}`](#{name})" for name in COMMANDS))
    return "\n".join([opening, *(_section(module_of(name).COMMAND) for name in COMMANDS)])


def _section(command: Command) -> str:
    lines = [f"## {command.name}", "", " ".join(str(command.description).split())]
    if positional := command.positional:
        lines += ["", f"Its first argument is {_cell(positional.help)}."]
    is_train = command.name == "train"
    for heading, fields in command.flags().items():
        lines += ["", f"**{_cell(heading)}**", "", "| Flag | Meaning |" + " Notes |" * is_train]
        lines.append("|---|---|" + "---|" * is_train)
        for key, field in fields.items():
            notes = ["fixed"] * (FIXED in field.metadata) + [f"`{by}`" for by, keys in KEYWORDS.items() if key in keys]
            typed = form(key, field).replace("|", r"\|")
            lines.append(f"| `{typed}` | {_cell(meaning(field))} |" + f" {', '.join(notes)} |" * is_train)
    return "\n".join([*lines, ""])


def _cell(text: str) -> str:
    """Return a help text as Markdown, with its flags as code."""
    escaped = re.sub(r"[|<*]", r"\\\g<0>", text)
    return re.sub(r"(?<![`\w])--[a-z][a-z-]*[a-z]", r"`\g<0>`", escaped)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
