"""Random numbers as pure functions of a key, so that there is no generator state to save or to shard.

A key is an int64. Each example of a step has one, and each use of it names a `Purpose`.
The hash is SplitMix64 (Steele, Lea and Flood, 2014), which gives the same bits on every device and release of torch.
"""

import hashlib
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

# SplitMix64's constants, as signed integers because torch has no unsigned 64-bit arithmetic.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)

_UNIFORM_BITS = 23  # float32 holds 24, and the last is for the half that keeps a value off 0 and 1


class Purpose(IntEnum):
    """What a random number is for, which keeps the uses of one key independent.

    Stored runs depend on these values: add to them, and never renumber.
    """

    ORDER = 1
    EXAMPLE = 2
    HELD_OUT = 3
    SAMPLE = 4
    AUGMENT = 5
    NOISE_LEVEL = 6
    NOISE = 7
    DROP_CONDITION = 8
    SAMPLER_NOISE = 9
    PRIOR = 10
    INITIALISE = 11
    FORWARD = 12
    LOADER = 13
    LATENT = 14
    JITTER = 15
    INITIALISE_CRITIC = 16
    CROP = 17
    DEGRADE = 18
    MASK = 19
    CAPTION = 20
    WARP = 21
    REDRAW = 22
    CAPTION_CHOICE = 23


def root_key(seed: int, purpose: Purpose, counter: int = 0) -> int:
    """Return the key of a seed and a purpose. `counter` tells steps or epochs apart."""
    digest = hashlib.blake2b(f"{seed}/{purpose.value}/{counter}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def child_keys(parent: int | Tensor, indices: int | Tensor) -> Tensor:
    """Return output number `indices` (from 0) of the generator seeded with `parent`. The two broadcast."""
    if isinstance(indices, int):
        indices = torch.full_like(torch.as_tensor(parent), indices)
    return _finish(_mix(parent + (indices + 1) * _GOLDEN))


def _mix(states: Tensor) -> Tensor:
    """Take the generator's states through the first two of the hash's three rounds, in place."""
    for count, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        states.bitwise_xor_(_shift_right(states, count)).mul_(multiplier)
    return states


def _finish(bits: Tensor) -> Tensor:
    """Apply the hash's last round, which leaves the top 31 bits as they are."""
    return bits.bitwise_xor_(_shift_right(bits, 31))


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Shift as if the bits were unsigned."""
    return (bits >> count).bitwise_and_((1 << (64 - count)) - 1)  # the mask undoes the sign extension


def uniform(keys: Tensor, purpose: Purpose, shape: Sequence[int] = ()) -> Tensor:
    """Return uniform [len(keys), *shape] float32, strictly inside (0, 1). Row i depends on keys[i] alone."""
    return uniforms(keys, {purpose: shape})[purpose]


def uniforms(keys: Tensor, shapes: Mapping[Purpose, Sequence[int]]) -> dict[Purpose, Tensor]:
    """Return what `uniform` does for each purpose, from one pass of the hash. A pass is some 30 launches."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    # A generator's state before its output i is its seed plus increments[i].
    increments = torch.arange(1, 1 + max(*sizes, 1 + max(shapes)), device=keys.device) * _GOLDEN
    purpose_keys = _finish(_mix(keys[:, None] + increments[: 1 + max(shapes)]))  # [n, purposes]
    states = [purpose_keys[:, purpose, None] + increments[:size] for purpose, size in zip(shapes, sizes, strict=True)]
    bits = _mix(torch.cat(states, dim=1) if len(states) > 1 else states[0])
    values = _shift_right(bits, 64 - _UNIFORM_BITS).float().add_(0.5).div_(2**_UNIFORM_BITS)
    parts = zip(shapes.items(), values.split(sizes, dim=1), strict=True)
    return {purpose: part.reshape(len(keys), *shape) for (purpose, shape), part in parts}


def normal(keys: Tensor, purpose: Purpose, shape: Sequence[int] = ()) -> Tensor:
    """Return standard normal values, shaped and keyed as by `uniform`. With 23 bits the tails end at 5.3."""
    return normal_quantile(uniform(keys, purpose, shape))


def normal_quantile(probability: Tensor) -> Tensor:
    """Return the inverse of the standard normal distribution function."""
    return math.sqrt(2) * torch.erfinv(2 * probability - 1)


def permutation(key: int, count: int) -> Tensor:
    """Return 0..count-1 in an order that depends on `key` alone."""
    return child_keys(key, torch.arange(count)).argsort()  # the hash is a bijection, so there are no ties


def seed_globals(seed: int, purpose: Purpose, counter: int = 0, device: torch.device | None = None) -> None:
    """Reseed the generators that dropout and other people's code sample from."""
    # torch's CPU generator reads 32 bits of its seed. Counting never repeats within them, where hashing would.
    value = (root_key(seed, purpose) + counter) % 2**32
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on the CPU after the block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
