"""One of our exports on the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub import logging as hub_logging
from huggingface_hub.errors import EntryNotFoundError

from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.storage.headers import EXPORT_NAME

_PIPELINE_INDEX = "model_index.json"


def download_export(name: str, revision: str | None) -> Path | None:
    """Return the export's file in the hub's cache, or None if the name is that of a diffusers pipeline."""
    verbosity = hub_logging.get_verbosity()
    hub_logging.set_verbosity_error()  # offline, it would print two lines for each of its tries
    try:
        try:
            hf_hub_download(name, _PIPELINE_INDEX, revision=revision)
        except EntryNotFoundError:  # not there, or offline and not in the cache
            return Path(hf_hub_download(name, EXPORT_NAME, revision=revision))
    except Exception as error:  # the kind depends on the hub's version and on its HTTP client
        raise TrainerError(
            f"Cannot load {name}: there is no {Path(name).absolute()}, and from the Hub: {first_line(error)}"
        ) from error
    finally:
        hub_logging.set_verbosity(verbosity)
    return None
