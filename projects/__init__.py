"""Research projects. Each is a binary on the shared core, and none imports another."""
