"""From files on disk to a manifest: a row for each example, with its file, labels, split and group."""

from core.datasets.manifest import HARMLESS_KEYS, Manifest, check_options, options
from core.datasets.reading import is_root, read_manifest
