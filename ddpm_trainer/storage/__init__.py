"""Private. The run folder: checkpoints, the log, where a launch begins and what is kept."""
