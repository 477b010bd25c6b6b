"""Pretrains E1CL8SL-H6D384-L128-MR4, the paper's larger model, on ShapeNetRender."""

from ml_collections import ConfigDict

from projects.vipformer.configs import published


def get_config() -> ConfigDict:
    return published(data={"workers": 8}, model={"width": 384, "heads": 6, "mlp_ratio": 4})
