"""Private. report.html: curves, grids and settings in one file that needs no network."""
