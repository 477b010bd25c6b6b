"""Colored MNIST: the standard test of an invariance penalty (Arjovsky et al., 2019)."""
