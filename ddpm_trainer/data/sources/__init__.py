"""Private. Folders, archives, arrays and tables, each read as a sequence of entries."""
