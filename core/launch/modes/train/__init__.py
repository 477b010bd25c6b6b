"""--mode=train: the state that a run starts from, and what saves and records it as it goes."""
