"""The bound on how much a compressed file, or a file's header, may make a reader allocate or write."""

from pathlib import Path

from core.errors import UserError

ALWAYS_ALLOWED_BYTES = 2**28
LARGEST_RATIO = 200


def check_expansion(file: Path | bytes, claimed: int, name: str = "") -> None:
    """Refuses a file that stands for `claimed` bytes, if that is over 256 MiB and 200 times its own size.

    Real data shrinks by a factor of up to about 50, and a run of zeros by 1,000 or more.

    Args:
        file: The file, or its content.
        claimed: The bytes that reading it would allocate or write.
        name: What the error calls it, if not its path.
    """
    if claimed <= ALWAYS_ALLOWED_BYTES:
        return
    size = len(file) if isinstance(file, bytes) else file.stat().st_size
    if claimed > LARGEST_RATIO * size:
        raise UserError(
            f"{name or file!s} has {size:,} bytes, but claims to hold {claimed:,}. It is damaged, or a "
            f"decompression bomb: the limit is {LARGEST_RATIO} times a file's size, or 256 MiB."
        )
