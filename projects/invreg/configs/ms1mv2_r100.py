"""IResNet-100 on MS1MV2, verified on RFW's four groups: upstream's recipe, for four GPUs."""

from ml_collections import ConfigDict

from projects.invreg.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"workers": 8}, model={"name": "r100"})
