from benchmarks import lora_fine_tune
from tests.benchmarks.output import numbers
from tests.helpers import checkpoint, names
from tests.pretrained import pipelines


def test_an_adapter_lowers_the_loss_on_held_out_boots(capsys):
    lora_fine_tune.main(["--base", pipelines.unconditional("base", width=8), "--steps", "10"])
    output = capsys.readouterr().out
    [split_before, split_after] = numbers("Data: # images .* # held out", output)
    assert split_before == split_after and sum(split_after) == 120
    [[before, after]] = numbers("held-out loss # before and # after", output)
    assert after < before
    assert names("results/boots", "*.png") == ["sample-1.png"]
    assert {"lora_" in name for name in checkpoint("results/boots")["model"]} == {True}
