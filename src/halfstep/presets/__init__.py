"""`train detector` and `train classifier`: a network and a recipe that are made for the data."""
