from benchmarks import class_accuracy
from benchmarks.race import sets
from tests.benchmarks.output import numbers
from tests.helpers import succeed


def test_a_run_that_knows_its_classes_scores_far_above_chance(fashion, capsys):
    # The mixture knows the classes before the network has learnt anything.
    model = "--recipe tiny --class-conditional --mixture-clusters 30 --mixture-first --sample-steps 4"
    succeed(f"train {model} --data {sets.FASHION} --steps 1 --num-samples 0 --out run")
    class_accuracy.main(["run", "--per-class", "4"])
    output = capsys.readouterr().out
    [[real]] = numbers("real test images: #%", output)
    counts, guidances, scores = zip(*numbers("# samples at guidance #: #%", output), strict=True)
    assert counts == (40, 40) and guidances == (1, 2)
    assert real > 60 and min(scores) > 40  # chance is 10
