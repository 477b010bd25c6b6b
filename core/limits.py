"""The bound on how much a compressed file, or a file's header, may make a reader allocate or write."""

from pathlib import Path

from core.errors import UserError

__all__ = ["check_expansion"]

ALWAYS_ALLOWED_BYTES, LARGEST_RATIO = 2**28, 200


def check_expansion(file: Path | bytes, claimed: int, name: str = "") -> None:
    """Refuses a file that stands for `claimed` bytes, if that is over 256 MiB and 200 times its own size.

    Real data shrinks by a factor of up to about 50, and a run of zeros by 1,000 or more.
    """
    if claimed <= ALWAYS_ALLOWED_BYTES:
        return
    size = len(file) if isinstance(file, bytes) else file.stat().st_size
    if claimed > LARGEST_RATIO * size:
        raise UserError(
            f"{name or file!s} has {size:,} bytes, but claims to hold {claimed:,}. It is damaged, or a "
            f"decompression bomb: the limit is {LARGEST_RATIO} times a file's size, or 256 MiB."
        )
