"""SimREC on RefCOCO: upstream's recipe. Give it the CSPDarknet as init.weights, and text.vectors."""

from ml_collections import ConfigDict

from projects.simrec.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"workers": 8})
