"""Pretrains E1CL8SL-H4D256-L128-MR2 on ShapeNetRender, with a ModelNet40 probe: upstream's recipe."""

from ml_collections import ConfigDict

from projects.vipformer.configs import published


def get_config() -> ConfigDict:
    return published(data={"workers": 8})
