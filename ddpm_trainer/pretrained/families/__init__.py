"""Private. One adapter for each layout of diffusers pipeline."""
