"""`halfstep ui`: data sets, training jobs and trained models in a browser."""
