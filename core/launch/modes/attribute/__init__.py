"""--mode=attribute: each training example's effect on a loss, by differentiating through the whole run."""
