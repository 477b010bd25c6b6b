"""ParallelFormer: masked pretraining and action recognition on skeletons."""
