"""--mode=sweep: a run for each point of a search."""
