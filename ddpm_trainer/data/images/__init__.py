"""Private. From one entry's bytes to the pixels that the model sees."""
