"""Private. From sources of pictures to an endless stream of batches."""
