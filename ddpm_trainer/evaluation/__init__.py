"""Private. Scores for samples: features, distances between sets of them, and a check for copies."""
