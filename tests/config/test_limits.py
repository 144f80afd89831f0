import json
import re

import pytest

from ddpm_trainer.cli.commands import COMMANDS
from ddpm_trainer.config.section import flag
from tests.helpers import ROOT


@pytest.mark.parametrize(
    "command",
    [
        "sample run --out out --count 1000000000",
        "sample run --out out --batch-size 10000000",
        "sample run --out out --steps 1000000000",
        "evaluate run --count 1000000000",
        "train --num-samples 1000000000",
        "train --batch-size 10000000",
        "train --depth 1000000",
        "train --widths 8,100000",
        "train --widths 8,8,8,8,8,8,8,8,8,8,8,8,8",
        "train --mixture-clusters 1000000000",
        "train --epochs 1e308",
    ],
)
def test_an_absurd_value_is_refused_by_its_flag(refused, command):
    assert re.search(f"Bad {command.split()[-2]}, .*(less than or equal to|at most) \\d", refused(command))


def test_a_bad_number_of_a_list_is_named_by_its_flag_alone(refused):
    assert "Bad --image-size, '100000'" in refused("train --image-size 100000")


def test_the_manual_states_every_limit_and_no_other():
    rows = re.findall(r"^\| (`--.*) \| ([\d,]+)", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    stated = {(name, int(most.replace(",", ""))) for names, most in rows for name in re.findall(r"--[\w-]+", names)}
    enforced = {
        (flag(key), float(most))
        for command in COMMANDS.values()
        for section in command.sections
        for key, schema in section.model_json_schema()["properties"].items()
        for most in re.findall(r'"maximum": ([\d.]+)', json.dumps(schema))
        if key in command.fields() and float(most) > 1  # the others are shares
    }
    assert enforced == stated
