"""Running a page of the manual from top to bottom, with each command shrunk to a moment's work."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import constants

from ddpm_trainer.cli.commands import COMMANDS
from ddpm_trainer.cli.main import main, parse
from tests.api.networks import Small
from tests.helpers import ROOT

SHRUNK = dict.fromkeys(("--image-size", "--width", "--height"), "16") | {
    "--largest-side": "32",
    "--count": "4",
    "--per-class": "2",
    "--batch-size": "2",
}
LENGTHS = ("--steps", "--epochs", "--minutes", "--save-every", "--warmup-steps")
SHRUNK_CODE = {"10_000": "2", "batch_size=64": "batch_size=2, num_samples=0", "image_size=64": "image_size=16"}


def blocks_of(page):
    """Each fenced block as its language and its text."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def follow(page, stand_ins, features):
    """Run the page's commands and Python. `stand_ins` maps the names of large models to tiny ones."""
    variables = {"MyNetwork": Small}
    for language, text in blocks_of(page):
        if language == "python":
            for large, small in SHRUNK_CODE.items():
                text = text.replace(large, small)
            exec(text, variables)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                words = [stand_ins.get(word, word) for word in shlex.split(line, comments=True) if word != "&"]
                _run(words, features)


def _run(words, features):
    """Run one of our own commands. A launcher is left out, and a program with a test of its own need only exist."""
    match words:
        case ["ddpm-trainer", command, *arguments]:
            parse(COMMANDS[command], arguments)  # as it is written
            assert main([command, *_shrunk(command, arguments, features)]) == 0, words
        case _ if "train.py" in words:
            _run(["ddpm-trainer", "train", *words[words.index("train.py") + 1 :]], features)
        case _ if "ddpm_trainer" in words:
            _run(["ddpm-trainer", *words[words.index("ddpm_trainer") + 1 :]], features)
        case ["python", "-m", module, *_]:
            assert find_spec(module), words
        case ["python", script, *_] if script.endswith(".py"):
            assert (ROOT / script).exists(), words
        case ["hf", "upload", name, folder]:
            repository, commit = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}"), "a" * 40
            shutil.copytree(folder, repository / "snapshots" / commit)
            (repository / "refs").mkdir()
            (repository / "refs/main").write_text(commit)


def _shrunk(command, arguments, features):
    kept = []
    for before, word in zip([None, *arguments], arguments, strict=False):
        if command != "train" or (word not in LENGTHS and before not in LENGTHS):
            kept += sorted(map(str, Path().glob(word))) if "*" in word else [SHRUNK.get(before, word)]
    added = {
        "train": "--steps 1 --batch-size 2 --num-samples 1 --sample-steps 2",
        "evaluate": "--count 4" if "--features" in arguments else f"--count 4 {features}",
    }
    if {"--condition", "--crops"} & set(arguments):  # a crop must fit into the tiny photographs
        kept += ["--image-size", "8"]
    return [*kept, *added.get(command, "").split()]
