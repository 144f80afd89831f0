"""Write docs/reference.md from the settings, and the table in docs/recipes.md from the recipes.

    python scripts/write_reference.py

A test fails while either is stale.
"""

import json
import re
from pathlib import Path

from ddpm_trainer.cli.commands import COMMANDS
from ddpm_trainer.cli.help import Command, form, meaning
from ddpm_trainer.config.given import KEYWORDS
from ddpm_trainer.config.recipe import COMMON, FOLDER, LIBRARY, recipe_names
from ddpm_trainer.config.section import FIXED, FlatSettings, flag, without
from ddpm_trainer.config.toml import read_config

PAGE = Path(__file__).parents[1] / "docs/reference.md"
RECIPES_PAGE = PAGE.with_name("recipes.md")

_TABLE_BEGINS = "<!-- scripts/write_reference.py writes this table. -->"
_TABLE_ENDS = "<!-- The table ends. -->"

_OPENING = """\
# Reference

This page has every command and flag, as `--help-all` prints them. `scripts/write_reference.py` writes it from the
settings. The commands are {commands}.

A flag of `train` is also a key of a [config file](training.md#settings). A *fixed* one cannot change when a run
resumes. The last column also names the class of [the Python API](library.md) that takes it as a keyword.
[Recipes](recipes.md) has the defaults that are "the recipe's".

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
    first_with: dict[tuple[str, str], str] = {}
    return "\n".join([opening, *(_section(COMMANDS[name], first_with) for name in COMMANDS)])


def recipes_page() -> str:
    """Return docs/recipes.md as it is, but with today's table between its markers."""
    before, _, rest = RECIPES_PAGE.read_text(encoding="utf-8").partition(_TABLE_BEGINS)
    after = rest[rest.index(_TABLE_ENDS) :]
    rows = ["| Recipe | On any device | On a CPU | On a GPU |", "|---|---|---|---|"]
    names = sorted(recipe_names(), key=lambda name: int(name.removesuffix("px")) if name.endswith("px") else 0)
    for name in (COMMON, *names, LIBRARY):
        table = read_config(FOLDER / f"{name}.toml")
        columns = (without(table, "cpu", "gpu"), table.get("cpu", {}), table.get("gpu", {}))
        rows.append(f"| **{name}** | {' | '.join(map(_as_toml, columns))} |")
    return "\n".join([before + _TABLE_BEGINS, "", *rows, "", after])


def _as_toml(values: FlatSettings) -> str:
    return ", ".join(f"`{key}={json.dumps(value, separators=(',', ':'))}`" for key, value in values.items())


def _section(command: Command, first_with: dict[tuple[str, str], str]) -> str:
    """Return a command's part of the page. `first_with` gains the command for each flag and meaning that is new."""
    lines = [f"## {command.name}", "", " ".join(str(command.run.__doc__).split())]
    if positional := command.positional:
        lines += ["", f"Its first argument is {_cell(positional.help)}."]
    is_train = command.name == "train"
    for heading, fields in command.flags().items():
        rows: list[str] = []
        shared: dict[str, list[str]] = {}
        for key, field in fields.items():
            typed, text = form(key, field).replace("|", r"\|"), _cell(meaning(command, key))
            if (first := first_with.setdefault((typed, text), command.name)) != command.name:
                shared.setdefault(first, []).append(f"`{flag(key)}`")
                continue
            notes = ["fixed"] * (FIXED in field.metadata) + [f"`{by}`" for by, keys in KEYWORDS.items() if key in keys]
            rows.append(f"| `{typed}` | {text} |" + f" {', '.join(notes)} |" * is_train)
        lines += ["", f"**{_cell(heading)}**"]
        if rows:
            lines += ["", "| Flag | Meaning |" + " Notes |" * is_train, "|---|---|" + "---|" * is_train, *rows]
        for first, flags in shared.items():
            lines += ["", f"As for [`{first}`](#{first}): {', '.join(flags)}."]
    return "\n".join([*lines, ""])


def _cell(text: str) -> str:
    """Return a help text as Markdown, with its flags as code."""
    escaped = re.sub(r"[|<*]", r"\\\g<0>", text)
    return re.sub(r"(?<![`\w])--[a-z][a-z-]*[a-z]", r"`\g<0>`", escaped)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
    RECIPES_PAGE.write_text(recipes_page(), encoding="utf-8")
