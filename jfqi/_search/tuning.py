"""Which stages a search has, and their block sizes, for each kind of device. No answer depends on them."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax

from jfqi._base.loops import power_of_two

# Below this many multiply-adds, or with this few targets or members, preparing a class costs more than it saves.
DIRECT_WORK = 2**22
FEW = 8
# The screen takes a second to compile and the sieve two, so each is left out until it can save some tens of
# milliseconds. Work is counted in multiply-adds, and comparing a score costs as much as `_COMPARISON` of them.
SCREENED_WORK = 2**29
SIEVED_WORK = 2**33
_COMPARISON = 32
# With fewer members, in all or for each action, reading the tables takes longer than the products that are saved.
MANY_MEMBERS = 1024
MEMBERS_PER_ACTION = 64
# A GPU waits for the host at each step of a loop whose length depends on the data, so its steps are far larger.
GPU_WIDTH = 16


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Screening:
    """The sizes of the screen.

    Attributes:
        block: Targets in one matrix product.
        tile: Members in one matrix product.
        group: Members that share one minimum.
        patience: Groups opened for a target before it is left to float64.
        tensor_cores: Whether it multiplies bfloat16 pieces, or else float32.
    """

    block: int
    tile: int
    group: int
    patience: int
    tensor_cores: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sieving:
    """The sizes of the sieve.

    Attributes:
        rank: The number of coordinates.
        depth: The tree has 2^depth leaves.
        step: A node has 2^step children.
        chunk: Members that are tested at once.
        tile: Members in one product of coordinates. A node that keeps no more is not split.
        block: Targets in one such product. Nor is a node that holds no more.
        most_kept: The share of the members beyond which the screen is quicker.
    """

    rank: int
    depth: int
    step: int
    chunk: int
    tile: int
    block: int
    most_kept: float


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tuning:
    """How a search is cut up.

    Attributes:
        direct: Whether to evaluate the definition for every pair.
        rows: Members or targets whose whole tables are held at once.
        block: Targets in one float64 product.
        tile: Members in one float64 product.
        doubts: Targets whose near ties are evaluated at once.
    """

    direct: bool
    rows: int
    block: int
    tile: int
    doubts: int
    screening: Screening | None
    sieving: Sieving | None


class Hardware(NamedTuple):
    """`width` multiplies the sides of the blocks."""

    width: int
    tensor_cores: bool


@functools.cache
def hardware() -> Hardware:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Hardware(1, False)
    # Bfloat16 products came to NVIDIA's cards with compute capability 8.
    return Hardware(GPU_WIDTH, "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8)


def tune(members: int, targets: int, shape: tuple[int, int], batch_size: int | None = None) -> Tuning:
    S, A = shape
    wide = hardware().width
    direct = min(members, targets) <= FEW or members * targets * S * A <= DIRECT_WORK
    all_targets = power_of_two(2 * targets - 1)
    if batch_size is not None:
        rows = min(batch_size, max(members, targets))
    elif direct:
        rows = max(2**20 * wide**2 // (S * A), 1)
    else:
        rows = min(power_of_two(max(2**19 * wide**2 / (S * A), min(2**23 / (S * A), 32)), 1, 4096 * wide), all_targets)
    has_many = not direct and members > max(MANY_MEMBERS, MEMBERS_PER_ACTION * A)
    work = has_many * members * targets * (S + _COMPARISON)
    screening = _screening(members, all_targets, S, wide) if work > SCREENED_WORK else None
    sieving = _sieving(targets, shape, wide) if work > SIEVED_WORK and targets >= MANY_MEMBERS else None
    block = min(256 * wide, targets)
    tile = min(512 * wide, members)
    return Tuning(direct, rows, block, tile, min(rows, 64 * wide), screening, sieving)


def _screening(members: int, targets: int, states: int, wide: int) -> Screening:
    # Opening a group costs group × S, and finding it costs members / group.
    group = power_of_two(2 * math.sqrt(members / states), 4, 256)
    # Smaller tiles are skipped more often, and multiply less efficiently.
    tile = power_of_two(max(members / 16, min(members / 2, 2048)), group, 4096 * wide)
    return Screening(min(512 * wide, targets), tile, group, 3, hardware().tensor_cores)


def _sieving(targets: int, shape: tuple[int, int], wide: int) -> Sieving:
    S, A = shape
    leaf = 256 * wide
    # For each pair, float64 costs 2.5 times the screen's product, and its passes as much as 100 more states.
    most_kept = S / (2.5 * S + 100)
    depth = max(targets // leaf, 1).bit_length() - 1
    return Sieving(min(16, S * A), depth, 3, 2048 * wide**2, 512 * wide, leaf, most_kept)
