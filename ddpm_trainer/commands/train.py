"""From layers of settings to a Trainer with its data and its model."""

import math
import re
import time
from pathlib import Path

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.defaults import for_a_new_model, for_the_loop
from ddpm_trainer.config.evaluation import FeatureSettings, MilestoneScoreSettings
from ddpm_trainer.config.inheritance import inherit
from ddpm_trainer.config.run import SECTIONS
from ddpm_trainer.config.section import DERIVED, FIXED, Layers, Values, fields_of
from ddpm_trainer.config.training import LaunchSettings
from ddpm_trainer.core.batch import Stream
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.locations import absolute_data, is_hub_model
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.dataset import Dataset, open_dataset
from ddpm_trainer.data.stream import TrainingStream
from ddpm_trainer.diffusion.mixture import SMALLEST_CLUSTER, Mixture
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.scoring import MilestoneScorer
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.dreambooth import prepare_text_data
from ddpm_trainer.storage.resume import Start, find_start, refuse_fixed_changes
from ddpm_trainer.storage.run_folder import RunFolder, open_checkpoint
from ddpm_trainer.training.setup import Parts, Request
from ddpm_trainer.training.trainer import Trainer
from ddpm_trainer.weights.autoguidance import GUIDE_SHARE
from ddpm_trainer.weights.build import build_model, needs_base
from ddpm_trainer.weights.load import find_base, open_base


def assemble(given: list[Values], recipe: Values | None = None) -> Trainer:
    """`given` are checked layers over the recipe, lowest first."""
    recipe, given = recipe or {}, [_portable(layer) for layer in given]
    asked = Layers(SECTIONS, {}, recipe, *given)
    launch = asked.resolve(LaunchSettings)
    distributed, folder = Distributed(launch.timeout), RunFolder(_run_folder(asked.values))
    start = distributed.on_main(lambda: find_start(folder, asked.values, SECTIONS))
    if start.checkpoint and "objective" not in start.checkpoint["settings"]:
        raise TrainerError(
            f"{start.path} is of a module of your own. Continue it with Trainer, or choose another --out."
        )

    base, origin = _base(asked.values.get("from_"), start)
    base_place = base.settings["base"] if base else ""
    inherited: Values = {}
    if base or "base" in start.stored:
        recipe, inherited = inherit(recipe, given, base.settings if base else start.stored)
    given = [recipe, *given]
    layers = Layers(SECTIONS, start.stored or inherited, *given)
    refuse_fixed_changes(start, layers.given, SECTIONS, complete=False)

    prompted = bool(base and base.takes_prompts)
    dataset, stream, data_settings = _open_data(layers, prompted, folder, distributed)
    refuse_fixed_changes(start, dataset.settings, SECTIONS, complete=False)
    values, on_cpu = layers.values | origin | data_settings, distributed.device.type == "cpu"
    is_new = not base and not start.checkpoint
    model = build_model((for_a_new_model(values, dataset, on_cpu) if is_new else {}) | values, base, on_cpu)
    distributed.say(dataset.summary)
    distributed.say(_describe(model))
    if is_new and model.mixture:
        distributed.say(_fit_mixture(model.mixture, dataset.stream))
    if base and not start.checkpoint and model.settings.get("mixture_first"):
        distributed.warn("The base's images will decide layout and colour. For other ones, give --no-mixture-first.")

    # A base run's checkpoint may be pruned or overwritten, and a fine-tune is nothing without it.
    place = base_place if needs_base(model.settings) and (start.imported or not start.checkpoint) else ""
    base_checkpoint = Path(place) if place.endswith(".pt") else None
    scoring = layers.resolve(MilestoneScoreSettings).stored() | layers.resolve(FeatureSettings).stored()
    defaults, rate_scale = for_the_loop(model, dataset, on_cpu)
    extra_settings = dataset.settings | model.settings | scoring
    request = Request(given, SECTIONS, extra_settings, defaults, base_checkpoint, rate_scale, GUIDE_SHARE)
    groups = {name: [each for each in part.parameters() if each.requires_grad] for name, part in model.named_parts()}
    parts = Parts(model, stream, groups={name: group for name, group in groups.items() if group})
    parts.validation = dataset.validation(
        layers.values.get("seed", 0), 2 if prompted else 16 if math.prod(model.shape[1:]) > 32**2 else 64
    )
    trainer = Trainer._assembled(parts, request, folder, start, distributed)

    def prepare_scores() -> None:
        cache = Path(layers.values.get("cache_dir") or default_cache_dir())
        extractor = Extractor(scoring["features"], distributed.device)
        parts.scorer = scorer = MilestoneScorer(model, dataset, scoring["score_samples"], extractor, cache)
        with trainer.ema_weights():
            distributed.say(scorer.describe())

    if scoring["score_samples"]:
        distributed.on_main(prepare_scores)
    return trainer


def _open_data(
    layers: Layers, prompted: bool, folder: RunFolder, distributed: Distributed
) -> tuple[Dataset, Stream, Values]:
    """With the stream to train on, and the settings that follow from the data."""
    reading, keep = layers.resolve(ReadingOptions), not layers.resolve(LaunchSettings).dry_run
    if reading.data and Path(reading.data).resolve() == folder.path.resolve():
        raise TrainerError("The run folder cannot be the data folder. Choose another --out.")
    with_captions = prompted and "instance_prompt" not in layers.values
    dataset = open_dataset(reading, layers.resolve(UsageOptions), with_captions, keep, distributed.warn)
    if len(set(distributed.gather(dataset.settings["fingerprint"]))) > 1:
        raise TrainerError("The machines of this launch see different images under --data.")
    if not prompted:
        return dataset, dataset.stream, dataset.settings
    stream, text_settings = prepare_text_data(dataset, layers.values | dataset.settings, keep, distributed.warn)
    return dataset, stream, dataset.settings | text_settings


def _portable(layer: Values) -> Values:
    """With absolute paths, and without what a config.toml has recorded about its own run's data and base."""
    recorded = {key for key, each in fields_of(SECTIONS).items() if FIXED in each.metadata and DERIVED in each.metadata}
    values = {key: value for key, value in layer.items() if key not in (*recorded, "base")}
    paths = {key: absolute_data(values[key]) for key in values.keys() & {"data", "val_data", "class_data"}}
    if "from_" in values and not is_hub_model(values["from_"]):
        paths["from_"] = str(Path(values["from_"]).absolute())
    return values | paths


def _run_folder(values: Values) -> Path:
    if "out" in values:
        return Path(values["out"])
    data = values.get("data")
    if not re.fullmatch(r"\d+|last|latest", values.get("resume", "0")):
        resumed = Path(values["resume"])
        for home in (home for home in (resumed, resumed.parent) if RunFolder(home).log.exists()):
            return home
        data = data or open_checkpoint(resumed)[1].get("settings", {}).get("data")
    if data is None:
        return Path("results/bundled")
    path = Path(data.removeprefix("hf:")).absolute()
    while not path.exists() and re.search(r"[*?\[{]", path.name):
        path = path.parent
    path = path.resolve() if path.name == ".." else path
    return Path("results") / ((path.name.partition(".")[0] if path.is_file() else path.name) or "data")


def _base(source: str | None, start: Start) -> tuple[DiffusionModel | None, Values]:
    """The model to build on, if one is needed, and the settings that identify it."""
    if start.path and source in (None, start.stored.get("from_")):
        # A requeued job: its own checkpoint has the weights, or names the very file that it began from.
        return (find_base(start.stored, start.path) if needs_base(start.stored) else None), {}
    source = source or start.stored.get("from_")
    if source is None:
        return None, {}
    base = open_base(source)
    origin = {"from_": source, "base": base.settings["base"], "base_fingerprint": base.settings["base_fingerprint"]}
    refuse_fixed_changes(start, origin, SECTIONS, complete=False)
    return base, origin


def _fit_mixture(mixture: Mixture, stream: TrainingStream) -> str:
    """Returns a line about it."""
    clusters, images = len(mixture.centres), len(stream.examples.distinct)
    if images < SMALLEST_CLUSTER * clusters:
        raise TrainerError(
            f"--mixture-clusters {clusters} needs {SMALLEST_CLUSTER} images to a cluster, and there are {images} "
            f"different ones. Give {images // SMALLEST_CLUSTER} at the very most."
        )
    began = time.perf_counter()
    mixture.fit(stream.read_unique, images)
    return f"Mixture: {clusters} clusters, fitted in {time.perf_counter() - began:.1f} s"


def _describe(model: DiffusionModel) -> str:
    settings = model.settings
    network = f"{settings['network']} {','.join(map(str, settings['widths']))}, " if "network" in settings else ""
    base = f"from {settings['base']}{' with its mixture' if model.mixture else ''}, " if "base" in settings else ""
    lora = f"LoRA of rank {settings['lora_rank']}, " if "lora_rank" in settings else ""
    sampler = f"{settings['sampler']} in {settings['sample_steps']} steps"
    return f"Model: {network}{base}{lora}objective {settings['objective']}, sampled by {sampler}"
