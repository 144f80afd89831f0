import re

from benchmarks.made_up_pairs import main


def test_a_model_that_has_hardly_trained_is_far_from_the_target(capsys):
    training = "--recipe tiny --image-size 32 --steps 1 --sample-steps 1 --num-samples 0"
    main(f"--out out --pairs 4 -- {training}".split())
    errors = re.search(r"Mean error of 255: (\S+) on new inputs, (\S+) on", capsys.readouterr().out).groups()
    assert all(3 < float(error) < 60 for error in errors)
