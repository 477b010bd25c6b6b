"""What the model minimises (`invariance`), and what partition learning does (`partition_objective`)."""
