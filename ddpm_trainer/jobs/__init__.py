"""Private. One builder for each kind of job. Each returns a `Job`, which is all that a `Trainer` needs."""
