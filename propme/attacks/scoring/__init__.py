"""Score each token of sampled training and held-out records under a model and its reference."""
