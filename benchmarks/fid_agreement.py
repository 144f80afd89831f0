"""Our FID beside torch-fidelity's and pytorch-fid's, each computed from the files by that package's own entry point.

    python -m benchmarks.fid_agreement SAMPLES REAL [--weights inception.pth]

Both folders hold PNG files of one size. Without --weights, all three get the same random ones.
"""

import argparse
import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import torch_fidelity
from pytorch_fid import fid_score, inception
from torch import nn

from ddpm_trainer.cli.main import main as ddpm_trainer


def write_random_weights(path: Path) -> None:
    """Write weights for FID's Inception under which its features still depend on the image."""
    torch.manual_seed(0)
    with patch.object(inception, "load_state_dict_from_url"), patch.object(nn.Module, "load_state_dict"):
        network = inception.fid_inception_v3()
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)  # under the default, the signal dies out on the way
    torch.save(network.state_dict(), path)


def ours(protocol: str, samples: str, real: str, weights: Path, scratch: Path) -> float:
    flags = ["--protocol", protocol, "--features", str(weights), "--out", str(scratch / protocol), "--device", "cpu"]
    if status := ddpm_trainer(["evaluate", samples, "--reference", real, *flags]):
        raise SystemExit(status)
    return json.loads((scratch / protocol / "scores.json").read_text())["frechet"]


def by_torch_fidelity(samples: str, real: str, weights: Path) -> float:
    found = torch_fidelity.calculate_metrics(
        input1=samples, input2=real, fid=True, cuda=False, verbose=False, feature_extractor_weights_path=str(weights)
    )
    return found["frechet_inception_distance"]


def by_pytorch_fid(samples: str, real: str, weights: Path) -> float:
    with patch.object(inception, "load_state_dict_from_url", return_value=torch.load(weights, weights_only=True)):
        return fid_score.calculate_fid_given_paths([samples, real], 16, "cpu", dims=2048, num_workers=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples")
    parser.add_argument("real")
    parser.add_argument("--weights", type=Path)
    arguments = parser.parse_args()
    folders, lines = (arguments.samples, arguments.real), []
    with tempfile.TemporaryDirectory() as scratch:
        if (weights := arguments.weights) is None:
            write_random_weights(weights := Path(scratch, "inception.pth"))
        for protocol, reference in (("fid", by_torch_fidelity), ("pytorch-fid", by_pytorch_fid)):
            our, their = ours(protocol, *folders, weights, Path(scratch)), reference(*folders, weights)
            lines.append(f"{protocol}: ours {our:.6f}, theirs {their:.6f}, apart by {abs(our / their - 1):.1e} of it")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
