"""The job of `ddpm-trainer train`: its run folder, any base model, and the builder for its kind."""

import re
from dataclasses import replace
from pathlib import Path

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.fine_tuning import AutoencoderOptions, FineTuningOptions
from ddpm_trainer.config.given import DATA_KEYS, FolderOptions
from ddpm_trainer.config.inheritance import as_flags, inherit, kept_from_its_run
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.core.locations import HUB_DATASET_PREFIX
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.jobs.data import open_data, reader_for
from ddpm_trainer.jobs.diffusion import diffusion_job
from ddpm_trainer.jobs.latents import find_autoencoder, with_latents
from ddpm_trainer.jobs.settings import refuse_early, resolve_model, resolve_own_model
from ddpm_trainer.jobs.text_to_image import text_to_image_job
from ddpm_trainer.models.own_network import NetworkFile
from ddpm_trainer.pretrained.stored import SAMPLED
from ddpm_trainer.storage.checkpoints import read_checkpoint, settings_of
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.run_folder import open_checkpoint
from ddpm_trainer.training.preparation import Job
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.weights.build import build_model
from ddpm_trainer.weights.load import Base, find_base, open_base, refuse_another_schedule
from ddpm_trainer.weights.places import Whereabouts

_RESULTS = Path("results")


def job_for(request: Layers) -> Job:
    """Return the job that a command asks for. Nothing is written but the data's cache."""
    context = RunContext.open(_run_folder(request), request)
    if network := _own_network(context):
        return _image_job(context.with_found({"kind": "own-network", "own_network": network.name}), None, network)
    base, options = _open_base(context)
    kind = base.model.spec.kind if base else "network"
    context = replace(context, options=options.with_found({"kind": kind}))
    return text_to_image_job(context, base) if base and kind == "text-to-image" else _image_job(context, base)


def _image_job(context: RunContext, base: Base | None, network: NetworkFile | None = None) -> Job:
    """Return a job without prompts: new images or image to image, in pixels or in latents, with or without a base."""
    refuse_early(context)
    autoencoder = find_autoencoder(context)
    context, dataset = open_data(context, reader_for(context, base), autoencoder)
    if autoencoder:
        context, dataset = with_latents(context, dataset, autoencoder)
    context, spec = resolve_own_model(context) if network else resolve_model(context, dataset, base)
    seed = context.options.section(ScheduleOptions).seed
    model = build_model(spec, base.model if base else None, seed, autoencoder, network)
    return diffusion_job(context, model, dataset, base)


def _own_network(context: RunContext) -> NetworkFile | None:
    """Return any network that the command names as FILE.py:CLASS."""
    options, resume = context.options, context.start.resume
    *files, flags = options.given
    if any(layer.section(NetworkOptions).network_file for layer in files):
        raise TrainerError("A config file cannot name code to run. Give --network FILE.py:CLASS in the command.")
    if (text := flags.section(NetworkOptions).network_file) is not None:
        return NetworkFile.named(text)
    if resume and not (stored := ModelSpec(resume.settings.layer)).is_built_in:
        name = stored.own_network
        what, how = ("network", f"--network FILE.py:{name}") if name else ("module", "Trainer")
        raise TrainerError(
            f"{resume.path} is of a {what} of your own. Continue it with {how}, or choose another --out."
        )
    return None


def _open_base(context: RunContext) -> tuple[Base | None, Layers]:
    """Return the model to build on, if one is needed, and the launch's options with what they inherit from it."""
    options, resume, stored = context.options, context.start.resume, ModelSpec(context.start.stored)
    stored_source = stored.settings.section(FineTuningOptions).from_
    source = context.request.section(FineTuningOptions).from_ or stored_source
    config, vae = options.section(FineTuningOptions).base_config, options.section(AutoencoderOptions).vae
    required = stored.required_base if resume else None
    if source is None and not stored.base:
        return None, options
    if resume and source == stored_source:
        # A requeued job: its own checkpoint has the weights, or names the very file that it began from.
        where = Whereabouts(base_config=config, vae=vae, is_a_hint=True)
        base = find_base(required, resume.path, where) if required else None
        return base, inherit(options, base.model.spec if base else stored)
    base = open_base(str(source), config, vae, like=required.base_fingerprint if required else SAMPLED)
    if required:
        refuse_another_schedule(required, base.spec)
    of_its_data = _kept_from_its_run(context, base) if options.stored == Layer() else {}
    return base, inherit(options, base.model.spec, of_its_data).with_found(base.spec.given())


def _kept_from_its_run(context: RunContext, base: Base) -> FlatSettings:
    """Return the settings of the data that a new run takes from its base, and name those that change what it sees."""
    typed, file = context.options.typed, Path(base.spec.base)
    if file.suffix == ".pt":
        places = {key: place for key in DATA_KEYS if (place := RunFolder(file.parent).place_in_config(key))}
        kept = kept_from_its_run(typed, settings_of(read_checkpoint(file, shapes_only=True)), places)
    else:
        kept = {} if base.model.spec.is_pipeline else kept_from_its_run(typed, base.model.spec.settings, None)
    if flags := as_flags(kept, typed):
        context.distributed.say(f"As in the run of --from: {', '.join(flags)}")
    return kept


def _run_folder(request: Layers) -> Path:
    """Return --out, or else the run folder that --resume points into, or else results/<name of the data>."""
    if out := request.section(FolderOptions).out:
        return Path(out)
    data = request.section(ReadingOptions).data
    resume = request.section(LaunchOptions).resume
    if resume and not re.fullmatch(r"\d+|last|latest", resume):
        for folder in (Path(resume), Path(resume).parent):
            if RunFolder(folder).log.exists():
                return folder
        if data is None:
            loaded, _ = open_checkpoint(Path(resume))
            data = settings_of(loaded.checkpoint).section(ReadingOptions).data
    if data is None and (base := request.section(FineTuningOptions).from_):  # whose data's name is that run's own
        return _RESULTS / f"{_name_of(str(Path(base).parent) if base.endswith('.pt') else base)}-tuned"
    return _RESULTS / ("bundled" if data is None else _name_of(data))


def _name_of(data: str) -> str:
    """Return the name of a folder, of a file without its suffixes, or of the folder above a pattern."""
    path = Path(data.removeprefix(HUB_DATASET_PREFIX)).absolute()
    while not path.exists() and re.search(r"[*?\[{]", path.name):
        path = path.parent
    if path.name == "..":
        path = path.resolve()
    name = path.name.partition(".")[0] if path.is_file() else path.name
    return name or "data"
