import mmap

from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import memory
from tests.benchmarks.output import numbers

LEAK = 4_000_000


def test_a_leak_shows_in_the_readings(capsys):
    leaked = []

    def leak(*_):
        leaked.append(mmap.mmap(-1, LEAK))  # fresh pages, where malloc might reuse some that are already resident
        leaked[-1].write(bytes(LEAK))

    with register_optimizer_step_post_hook(leak):
        memory.main(["--steps", "20", "--save-every", "10"])
    steps, megabytes = zip(*numbers("step #: # MB", capsys.readouterr().out), strict=True)
    assert steps == tuple(range(2, 21, 2))
    assert megabytes[-1] - megabytes[0] > 0.8 * 18 * LEAK / 1e6
