"""Work across processes. With one process, every function here is the identity or does nothing."""

from core.distributed.collectives import all_gather, all_reduce, own_rows
from core.distributed.group import (
    barrier,
    from_main,
    gather_objects,
    is_main,
    process_group,
    rank,
    world_size,
)
from core.distributed.shards import own_range

__all__ = ["all_gather", "all_reduce"]
