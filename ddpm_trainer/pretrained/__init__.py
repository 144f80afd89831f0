"""Private. Models that come from, or go to, diffusers. Needs the `pretrained` extra."""
