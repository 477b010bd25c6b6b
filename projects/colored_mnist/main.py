"""Trains on Colored MNIST: `python -m projects.colored_mnist.main --help`."""

from core.launch import Project, launch
from projects.colored_mnist import configs, data, task

PROJECT = Project("colored_mnist", configs, configs.defaults, data.load, task.build)

if __name__ == "__main__":
    launch(PROJECT)
