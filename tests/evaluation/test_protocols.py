import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from pytorch_fid import fid_score, inception
from torch_fidelity import metric_fid, utils

from benchmarks.fid_agreement import write_random_weights
from ddpm_trainer.config import scores as settings
from ddpm_trainer.evaluation import protocols, search
from ddpm_trainer.evaluation.features import Extractor
from tests.helpers import noise_picture, succeed, write_pictures


def scores(folder):
    return json.loads(Path(folder, "scores.json").read_text())


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("inception") / "inception.pth"
    write_random_weights(path)
    return path


def features_by_torch_fidelity(folder, weights, monkeypatch):
    options = {"cuda": False, "verbose": False, "feature_extractor_weights_path": weights, "save_cpu_ram": True}
    extractor = utils.create_feature_extractor("inception-v3-compat", ["2048"], **options)
    return utils.extract_featuresdict_from_input_id(1, extractor, input1=folder, **options)["2048"].double()


def features_by_pytorch_fid(folder, weights, monkeypatch):
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: torch.load(weights))
    files = sorted(Path(folder).iterdir())
    return torch.from_numpy(fid_score.get_activations(files, inception.InceptionV3(), 4, num_workers=0))


def distance_by_torch_fidelity(*sets):
    return metric_fid.fid_statistics_to_metric(*map(metric_fid.fid_features_to_statistics, sets), verbose=False)[
        "frechet_inception_distance"
    ]


def distance_by_pytorch_fid(*sets):
    return fid_score.calculate_frechet_distance(*(x for each in sets for x in (each.mean(0).numpy(), np.cov(each.T))))


@pytest.mark.filterwarnings("ignore:The `disp` argument", "ignore:Matrix is")
@pytest.mark.parametrize(
    ("protocol", "their_features", "their_distance"),
    [
        ("fid", features_by_torch_fidelity, distance_by_torch_fidelity),
        ("pytorch-fid", features_by_pytorch_fid, distance_by_pytorch_fid),
    ],
)
def test_our_fid_is_that_of_the_reference_package(weights, monkeypatch, protocol, their_features, their_distance):
    for folder, seeds, mode in (("drawn", range(4), "RGB"), ("real", range(4, 8), "L")):
        Path(folder).mkdir()
        for seed in seeds:  # larger than the size at which they would be trained on
            noise_picture(seed, (8, 8)).resize((72, 80)).convert(mode).save(f"{folder}/{seed}.png")
    succeed(f"evaluate drawn --reference real --protocol {protocol} --features {weights} --out out")

    # Their matrix root takes a minute in 2,048 dimensions. In a basis of the features' span the distance is the same.
    sets = [their_features(folder, weights, monkeypatch) for folder in ("drawn", "real")]
    basis = torch.linalg.qr(torch.cat(sets).T).Q
    assert scores("out")["frechet"] == pytest.approx(their_distance(*(each @ basis for each in sets)), rel=1e-5)
    assert scores("out")["frechet"] > 0.1 and "not the published file" in scores("out")["departures"][1]


def test_fd_dinov2_resizes_the_position_embeddings_as_torch_hub_does():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 14, "image_size": 518}
    transformers.Dinov2Model(transformers.Dinov2Config(initializer_range=0.2, **sizes)).save_pretrained("dino")
    images = np.asarray(noise_picture(0))[None]
    usual, standard = (Extractor("dino", torch.device("cpu"), protocol=each) for each in (None, "fd-dinov2"))
    assert (usual.of_batch(images) - standard.of_batch(images)).abs().max() > 1e-4
    assert usual.fingerprint != standard.fingerprint

    # Patch i then lies at (i + 0.5) * 37 / 16.1 of the 37 stored ones.
    stored = usual._network.embeddings.position_embeddings[0, 1:].T.reshape(1, 8, 37, 37)
    places = 2 * (torch.arange(16) + 0.5) / 16.1 - 1
    grid = torch.stack(torch.meshgrid(places, places, indexing="xy"), -1)[None]
    expected = F.grid_sample(stored, grid, "bicubic", "border", align_corners=False).reshape(8, -1).T
    torch.testing.assert_close(standard._network.embeddings.position_embeddings[0, 1:], expected, atol=1e-4, rtol=0)


def test_a_protocol_takes_all_training_images_and_names_each_departure(tiny, features, monkeypatch, capsys):
    write_pictures("data/train", 12)
    write_pictures("data/test", 20, first=12)
    tiny("--data data --out run --steps 1 --sample-steps 1")
    for module in (settings, protocols):
        monkeypatch.setattr(module, "STANDARD_COUNT", 6)
    monkeypatch.setitem(settings.STANDARD_FEATURES, "fd-dinov2", features.split()[1])
    for reference in ("", "--reference data"):
        succeed(f"evaluate run --protocol fd-dinov2 {reference}")
        assert [scores("run/evaluation")[key] for key in ("samples", "reference_images", "departures")] == [6, 12, []]
        assert "by the standard protocol" in capsys.readouterr().out
    succeed("evaluate run --protocol fd-dinov2 --count 5 --reference-count 7")
    assert "published figures: it is of 5 samples, not 6; it is against 7 real" in capsys.readouterr().out
    assert "does not compare with published figures" in Path("run/report.html").read_text()


def test_no_batch_of_samples_outlives_the_next(tiny, features, monkeypatch):
    def watched(*arguments):
        most_alive.append(sum(batch() is not None for batch in batches))
        batches.append(weakref.ref(batch := np.array(sample_bytes(*arguments))))
        return batch

    batches, most_alive, sample_bytes = [], [], search.sample_bytes
    monkeypatch.setattr(search, "sample_bytes", watched)
    tiny("--out run --steps 1 --sample-steps 1")
    succeed(f"evaluate run --count 50 --cache-dir cache {features}")
    assert len(batches) == 4 and max(most_alive) == 0
    assert len(Path("run/evaluation/copies.csv").read_text().splitlines()) == 51
    assert not [path for path in Path("cache").glob("*/*") if path.is_file() and path.stat().st_size]


def test_a_file_of_weights_cannot_run_code_and_wrong_ones_are_named(refused, pictures, features):
    class Planting:
        def __reduce__(self):
            return open, ("planted", "w")

    torch.save(Planting(), "code.pth")
    torch.save({"fc.weight": torch.zeros(1000, 2048)}, "other.pth")
    command = f"evaluate {pictures} --reference {pictures}"
    assert "not a file of tensors" in refused(f"{command} --features code.pth") and not Path("planted").exists()
    assert "not torchvision's" in refused(f"{command} --features other.pth")
    assert "no such file" in refused(f"{command} --protocol fid --features missing.pth")
    assert "takes a file of Inception's weights" in refused(f"{command} --protocol fid {features}")
    assert "takes a folder with facebook/dinov2-large" in refused(
        f"{command} --protocol fd-dinov2 --features other.pth"
    )
    noise_picture(0, (9, 9)).save(write_pictures("mixed", 4) / "odd/9.png")
    assert "Give --image-size" in refused(f"evaluate mixed --reference {pictures} --protocol fd-dinov2 {features}")
