"""Scores a pretrained encoder with `probes` and a segmenter by its `parts`, and draws `pictures`."""
