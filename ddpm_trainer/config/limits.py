"""The most that each count and size may be. All are far above real use, and are there to catch a slip at once."""

from ddpm_trainer.config.section import Section

_MOST_IMAGES = 1_000_000
_MOST_SAMPLER_STEPS = 100_000

LIMITS: dict[str, int] = {
    "count": _MOST_IMAGES,
    "reference_count": _MOST_IMAGES,
    "score_samples": _MOST_IMAGES,
    "num_samples": 10_000,
    "sample_steps": _MOST_SAMPLER_STEPS,
    "mixture_steps": _MOST_SAMPLER_STEPS,
    "batch_size": 1_000_000,
    "accumulate": 100_000,
    "epochs": 10**12,
    "warmup_epochs": 10**12,
    "minutes": 10**8,
    "threads": 4096,
    "widths": 8192,
    "patch_size": 512,
    "res_blocks": 64,
    "depth": 256,
    "mixture_clusters": 100_000,
    "lora_rank": 8192,
}
"""By a setting's key. For a list, this is the limit of each number in it."""

MOST_STAGES = 12


def first_excess(section: Section) -> tuple[str, str] | None:
    """Return the key of the first setting that is over its limit, and a phrase for that limit."""
    # Beside a count of images, --steps are the sampler's. Those of a run cost no memory, and have no limit.
    limits = LIMITS | ({"steps": _MOST_SAMPLER_STEPS} if "count" in type(section).model_fields else {})
    for key in section.given_keys():
        value = getattr(section, key)
        numbers = value if isinstance(value, tuple) else [value]
        if key in limits and max(numbers) > limits[key]:
            return key, f"{limits[key]:,}"
        if key == "widths" and len(numbers) > MOST_STAGES:
            return key, f"{MOST_STAGES} stages"
    return None
