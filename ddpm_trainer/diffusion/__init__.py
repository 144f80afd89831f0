"""Private. Processes, objectives, samplers and guidance: mathematics only, no files."""
