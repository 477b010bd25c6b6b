"""ViPFormer: contrastive pretraining of a point-cloud encoder, with renderings as a second modality."""
