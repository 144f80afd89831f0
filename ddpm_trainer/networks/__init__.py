"""Private. Networks from (image, time, label) to an image of the same shape."""
