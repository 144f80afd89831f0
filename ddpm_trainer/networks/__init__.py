"""Private. Networks from (images, time, condition) to images."""
