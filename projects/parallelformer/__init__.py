"""ParallelFormer: masked pretraining and action recognition on 3-D skeletons."""
