import shlex

import pytest

from ddpm_trainer import Trainer, TrainerError
from ddpm_trainer.cli.commands import COMMANDS
from ddpm_trainer.cli.main import parse
from tests.helpers import Regression, loader, run


def help_of(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(command)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_the_short_help_fits_a_screen_and_its_examples_parse(name, capsys):
    lines = help_of(f"{name} --help", capsys).splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 80
    examples = [shlex.split(line)[2:] for line in lines if line.startswith(f"  ddpm-trainer {name} ")]
    assert examples and all(parse(COMMANDS[name], example) for example in examples)


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("train --resolution 64", "Did you mean --image-size?"),
        ("train --train_batch_size=8", "Did you mean --batch-size?"),
        ("train --learning_rate 1", "Did you mean --lr?"),
        ("train --image_size 8", "Did you mean --image-size?"),
        ("train --pretrained_model_name_or_path x", "Did you mean --from?"),
        ("train --epoch 3", "Did you mean --epochs?"),
        ("train --milestone 3", "Did you mean --resume?"),
        ("train --num_workers 3", "no workers"),
        ("train photos", "write --data photos"),
        ("sample run --milestone 3", "RUN/model-3.pt"),
        ("sample run --num-samples 3", "Did you mean --count?"),
        ("sample run --flip x", "See `ddpm-trainer sample --help-all`."),
    ],
)
def test_an_unknown_flag_gets_the_right_hint_or_none(refused, command, hint):
    assert hint in refused(command)


def test_another_trainers_keyword_gets_ours():
    with pytest.raises(TrainerError, match=r"Did you mean steps\?"):
        Trainer(Regression(), loader(), out="run", train_num_steps=3)


@pytest.mark.parametrize(
    ("command", "entry"),
    [
        ("train", "--lr-schedule constant|linear|cosine|wsd|inverse-sqrt wsd is warm-up"),
        ("train", "--timesteps N ddpm: the number of noise levels. Default: 1000."),
        ("train", "--tensorboard, --no-tensorboard Log to TensorBoard, in the run folder. This launch:"),
        ("train", "left to right. Default: the recipe's, or else off."),
        ("train", "their own step size. Default: the recipe's."),
        ("sample", "More is smoother. Default: the model's own."),
        ("sample", "--count N The number of images. Default: 16."),
        ("train", "lies in this range. Default: 0.0,1.0."),
        ("check-data", "DATA anything that --data takes"),
        ("evaluate", "--count N The number of samples. Default: 1000."),
        ("export", "--format safetensors|diffusers|lora"),
        ("train", "--image-size SIZE N or HxW."),
        ("train", "--val-data PATH"),
        ("train", "--widths N,N,..."),
    ],
)
def test_the_help_gives_each_flag_its_form_its_meaning_and_its_default(command, entry, capsys):
    text = " ".join(help_of(f"{command} --help-all", capsys).split())
    assert entry in text
    assert "None" not in text and " X " not in text and "--fingerprint" not in text
