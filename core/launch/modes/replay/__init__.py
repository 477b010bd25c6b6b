"""--mode=replay: takes a step again, and says which examples and which layer made it go wrong."""
