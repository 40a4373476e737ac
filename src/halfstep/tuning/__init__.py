"""The search for the fastest or smallest plan within an accuracy budget."""
