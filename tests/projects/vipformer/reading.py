"""Reads one shape file as a data set would."""

from projects.vipformer.data.clouds import as_stored, parse


def read_cloud(path, config):
    return as_stored(parse(path, config).points, config)
