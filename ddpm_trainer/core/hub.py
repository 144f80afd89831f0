"""Files of models on the Hugging Face Hub, and the libraries that load them, without their chatter."""

import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub import logging as hub_logging
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.errors import first_line, import_extra

_LOG_IN = "run `hf auth login` or set HF_TOKEN."
_OFFLINE = "it is not in the cache, and the Hub cannot be reached. Is this machine offline?"
_REASONS = (  # a subclass comes before its base
    (GatedRepoError, f"it is gated. Accept its terms on its page of the Hub, and {_LOG_IN}"),
    (RepositoryNotFoundError, f"no such repository is open to you. Check its name, and if it is private, {_LOG_IN}"),
    (RevisionNotFoundError, "the repository has no branch, tag or commit of the name after the @."),
    (OfflineModeIsEnabled, _OFFLINE),
    (LocalEntryNotFoundError, _OFFLINE),
    (EntryNotFoundError, "the repository lacks {file}. If it holds single files, download one and give its path."),
)


def reason_for(error: BaseException) -> str:
    """Return why a download or a load failed, in one line. Libraries wrap the Hub's errors in ones of their own."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, LocalEntryNotFoundError) and isinstance(cause.__cause__, HfHubHTTPError):
            return f"the Hub refused it: {' '.join(str(cause.__cause__).split())}"  # as for a token without the right
        for kind, reason in _REASONS:
            if isinstance(cause, kind):
                url = str(getattr(getattr(cause, "response", None), "url", "the file"))
                return reason.format(file=url.partition("?")[0].rpartition("/")[2])
        cause = cause.__cause__ or cause.__context__
    return first_line(error)


def model_file(location: str, *names: str, revision: str | None = None) -> tuple[str, Path, str | None]:
    """Return the first of these files that a folder or a hub's model has: its name, its path, and any commit.

    Whatever goes wrong is an OSError. Asking for each file by name works offline too, which listing them would not.
    """
    if not is_hub_model(location):
        if name := next((name for name in names if Path(location, name).exists()), None):
            return name, Path(location, name), None
        raise FileNotFoundError(f"no {names[0]} was found there.")
    verbosity = hub_logging.get_verbosity()
    hub_logging.set_verbosity_error()  # offline, it would print two lines for each of its tries
    try:
        path = Path(hf_hub_download(location, names[0], revision=revision))
    except Exception as error:  # the kind depends on the hub's version and on its HTTP client
        if names[1:] and isinstance(error, EntryNotFoundError):  # not there, or offline and not in the cache
            return model_file(location, *names[1:], revision=revision)
        raise OSError(reason_for(error)) from error
    finally:
        hub_logging.set_verbosity(verbosity)
    return names[0], path, path.parents[names[0].count("/")].name  # the cache keeps each file in snapshots/<commit>/


def import_quietly(library: str) -> Any:
    """Return diffusers or transformers with its bars and its log off. They log as errors what they go on to mend."""
    module = import_extra(library, "pretrained")
    module.utils.logging.disable_progress_bar()
    module.utils.logging.set_verbosity(module.utils.logging.CRITICAL)
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks`")  # diffusers' own call, which no user can mend
    return module
