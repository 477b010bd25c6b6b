"""The usual ways of doing what the product does, to time it against."""

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

from core import rng, tree
from core.data import batch_key, example_keys
from core.optim import Clock
from core.task import Context
from core.train.initial import trainable_names
from core.train.precision import resolve


def _move(model, device):
    """Like `model.to(device)`, which would keep the parameters' class, as the stand-in GPU cannot."""
    for layer in model.modules():
        for tensors in (layer._parameters, layer._buffers):
            present = {name: x for name, x in tensors.items() if x is not None}
            tensors.update({name: x.detach().to(device) for name, x in present.items()})


class ModuleTrainer:
    """A task's model as an ordinary module, updated in place by `torch.optim` at a constant rate."""

    def __init__(self, task, lr=1e-4, device="cpu"):
        self.task = task
        self.device = torch.device(device)
        with rng.seeded(rng.key(0, "init")):
            self.model = task.model().train()
        if self.device.type != "cpu":
            _move(self.model, self.device)
        extras = task.extras(rng.key(0, "extras")) if task.extras else {}
        self.extras = tree.map_leaves(lambda x: x.to(device), extras)
        params = dict(self.model.named_parameters())
        names = trainable_names(task)
        for name, param in params.items():
            param.requires_grad_(name in names)
        trained = {name: params[name] for name in names}
        # None leaves the choice of kernels to torch.
        self.fast_kernels = True if self.device.type == "cuda" else None
        self.optimizer = self._like(task.optimizer, trained, lr, fused=self.fast_kernels)
        self.clipped = [trained[name] for name in task.recipe.clipped(trained)]
        tensors = trained | {n: x for n, x in self.model.named_buffers() if x.is_floating_point()}
        chosen = task.recipe.average.rule(tensors) if task.recipe.average else []
        self.live = [tensors[name] for name in chosen]
        self.average = {name: tensors[name].detach().clone() for name in chosen}

    @staticmethod
    def _like(optimizer, params, lr, fused):
        """The torch optimiser that has the same state, and decays the same parameters."""
        state = optimizer.init(
            {name: torch.empty(param.shape, device="meta") for name, param in params.items()}
        )
        decay = state.get("weight_decay", {"mask": {}, "hyper": {"decay": 0.0}})
        decayed = [x for name, x in params.items() if name in decay["mask"]]
        others = [x for name, x in params.items() if name not in decay["mask"]]
        groups = [
            {"params": decayed, "weight_decay": float(decay["hyper"]["decay"])},
            {"params": others, "weight_decay": 0.0},
        ]
        if "adam" in state:
            return torch.optim.AdamW(groups, lr, fused=fused)
        return torch.optim.SGD(groups, lr, momentum=0.9, fused=fused)

    def prepare(self, batch):
        """The augmented batch and the context, which on a GPU a loader would have made."""
        keys = (batch_key(0, 0).to(self.device), example_keys(0, 0, batch["index"].cpu()).to(self.device))
        average = {"params": self.average, "buffers": {}}
        context = Context(*keys, Clock.at(0, 1).to(self.device), self.extras, average)
        if self.task.augment:
            batch = self.task.augment(batch, context)
        return batch, context

    def step(self, batch):
        return self.update(*self.prepare(batch))

    def update(self, batch, context):
        task = self.task
        dtype = getattr(torch, resolve(self.task.recipe.precision, self.device))
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            loss = task.loss(self.model, batch, context)["loss"].mean()
        loss.backward()
        if task.recipe.clip_norm:
            nn.utils.clip_grad_norm_(self.clipped, task.recipe.clip_norm, foreach=self.fast_kernels)
        self.optimizer.step()
        if self.average:
            with torch.no_grad():
                torch._foreach_lerp_(list(self.average.values()), self.live, 1 - task.recipe.average.decay)
        return loss.detach()


class PerImageTransforms(torch.utils.data.Dataset):
    """Grey images [N, S, S] that are flipped, cropped and normalised one by one, as torchvision does it."""

    def __init__(self, images, labels, padding):
        self.images = images
        self.labels = labels
        self.padding = padding

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = Image.fromarray(self.images[index])
        if torch.rand(1) < 0.5:
            image = ImageOps.mirror(image)
        top, left = (int(torch.randint(2 * self.padding + 1, (1,))) for _ in range(2))
        image = ImageOps.expand(image, self.padding).crop((left, top, left + image.width, top + image.height))
        pixels = torch.from_numpy(np.array(image))[None].float().div(255)
        mean = torch.tensor([0.5])[:, None, None]
        std = torch.tensor([0.5])[:, None, None]
        return pixels.sub(mean).div(std), int(self.labels[index])


def written_out_objective(logits, features, labels, temperature=0.3, penalty_weight=0.2):
    """InvReg's default partition objective, with a [B, B] matrix of weights for each environment."""
    unit = nn.functional.normalize(features)
    scores = unit @ unit.T / temperature
    negatives = labels[:, None] != labels
    positives = ~negatives & ~torch.eye(len(labels), dtype=torch.bool)
    pulled = (scores * positives).sum(1) / positives.sum(1).clamp(min=1)
    shares = logits[labels].softmax(1)
    losses = []
    for share in shares.T:
        weights = negatives * share
        weights = positives + negatives.sum(1, keepdim=True) * weights / weights.sum(1, keepdim=True)
        contrasts = (weights * scores.exp()).sum(1).log() - pulled
        mass = share * positives.any(1)
        losses.append((mass * contrasts).sum() / mass.sum())
    losses = torch.stack(losses)
    mean = shares.mean(0)
    return (mean * mean.log()).sum() - losses.mean() - penalty_weight * losses.var()
