"""Private. From flags and files to typed, frozen specs. Nothing here imports torch."""
