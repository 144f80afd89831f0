"""Private. What watches a run from the main process: validation, grids, loggers, the progress bar and the report."""
