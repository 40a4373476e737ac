"""Scripts that measure Halfstep against fair baselines. Run them from the repository root."""
