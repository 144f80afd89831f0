"""Private. The loop, and the life of a launch around it. Nothing here knows of diffusion."""
