"""Tiny models of the transformers library."""

from torch import nn

from tests.core.model.zoo.base import tokens, trains


class Hosted(nn.Module):
    def __init__(self, model, inputs):
        super().__init__()
        self.model = model
        self.inputs = inputs

    def forward(self, x):
        logits = self.model(**self.inputs(x)).logits
        return logits if logits.ndim == 2 else logits[:, -1, :3]


def pixels(x):
    return {"pixel_values": (x[:, :, None] * x[:, None])[:, None].repeat(1, 3, 2, 2)}


SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}


@trains
def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=16, patch_size=8, num_labels=3, **SIZES)
    return Hosted(ViTForImageClassification(config), pixels)


@trains
def bert():
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(vocab_size=11, max_position_embeddings=8, **SIZES)
    return Hosted(BertForMaskedLM(config), lambda x: {"input_ids": tokens(x)})


@trains
def gpt2(use_cache=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(vocab_size=11, use_cache=use_cache, **sizes)
    return Hosted(GPT2LMHeadModel(config), lambda x: {"input_ids": tokens(x)})


@trains
def gpt2_with_a_cache():
    return gpt2(use_cache=True)


@trains
def gpt2_with_its_own_checkpoints():
    hosted = gpt2()
    hosted.model.activation_checkpointing_enable()
    return hosted


@trains
def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=3
    )
    return Hosted(ResNetForImageClassification(config), pixels)
