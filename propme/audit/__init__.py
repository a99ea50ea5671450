"""The audit: which training records a run leaked, and the verdict on releasing the model."""
