"""Part segmentation: a label for each point of a shape whose category is known."""
