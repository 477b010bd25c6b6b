"""The networks: the two `encoders` with their `trunk` and `geometry`, and the `segmenter` of parts."""
