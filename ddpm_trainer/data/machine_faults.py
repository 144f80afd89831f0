"""Telling a passing trouble of the machine from a damaged file.

A skipped file stays skipped in the cache, and changes what a run trains on. So only the file itself may be the reason.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from ddpm_trainer.errors import TrainerError

# A damaged header can lead to a seek that is invalid or too far.
_OF_THE_FILE = {
    *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.ENXIO, errno.EILSEQ, errno.EINVAL, errno.EOVERFLOW, errno.EFBIG),
}
_SIGNS_OF_NO_MEMORY = ("out of memory", "memory allocation", "can't allocate memory")  # of the codecs, and of torch


class MachineFault(TrainerError):
    """A file could not be read just now, through no fault of its own."""


def raise_machine_fault(error: BaseException, name: object) -> None:
    """Raise a `MachineFault` if the machine caused this error in reading `name`. Call it before blaming the file."""
    cause: BaseException | None = error
    while cause:  # libraries answer an OSError with an error of their own
        if isinstance(cause, MachineFault):
            raise cause from None
        if _is_lack_of_memory(cause):
            raise MachineFault(
                f"Out of memory at {name}. Free some memory and run the same command again, or move that away."
            ) from error
        if isinstance(cause, OSError) and cause.errno is not None and cause.errno not in _OF_THE_FILE:
            raise MachineFault(
                f"Cannot read {name}: {cause.strerror}. Mend that and run the same command again, or move that away."
            ) from error
        cause = cause.__cause__ or cause.__context__


@contextmanager
def explaining_machine_faults(name: object) -> Iterator[None]:
    """Turn the machine's troubles inside the block into a `MachineFault`, and let all other errors pass."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        raise_machine_fault(error, name)
        raise


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS_OF_NO_MEMORY)
