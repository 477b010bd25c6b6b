"""IRM on environments that EIIL infers (Creager et al., 2021). Published test accuracy: 68.4 ± 2.7."""

from ml_collections import ConfigDict

from projects.colored_mnist.configs import defaults


def get_config() -> ConfigDict:
    return defaults(loss={"weight": 191257.186}, robust={"infer": "eiil", "infer_share": 0.2})
