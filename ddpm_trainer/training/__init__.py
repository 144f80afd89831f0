"""Private. The loop and what it keeps on disk. Nothing here knows of diffusion."""
