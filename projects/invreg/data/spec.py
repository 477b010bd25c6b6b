"""What the task needs to know about the data."""

import base64
import hashlib

import numpy as np

from core.data import Spec


class FaceSpec(Spec, total=False):
    """The facts about a set of training faces that are saved with the weights.

    Attributes:
        identities: The number of the head's classes. It is 0 for an imported backbone without a head.
        roster: A hash of who they are, which tells whether a trained head is for the same people.
        groups: Each identity's known group, as `encode` writes it.
        given_partitions: The partitions that are active from the first step, in the same form.
        refuses_photographs: Absent from the runs of earlier releases, which resized any image into a crop.
    """

    identities: int
    roster: str
    groups: str
    given_partitions: list[str]
    refuses_photographs: bool


def roster_hash(description: bytes) -> str:
    """The spec's "roster", from bytes that describe the identities."""
    return hashlib.sha256(description).hexdigest()[:16]


def encode(environments: np.ndarray) -> str:
    """Each identity's group or environment [C], from 0 to 255, as text for the spec."""
    return base64.b64encode(environments.astype(np.uint8).tobytes()).decode()


def decode(text: str) -> np.ndarray:
    """The int64 array [C] that `encode` was given."""
    return np.frombuffer(base64.b64decode(text), np.uint8).astype(np.int64)
