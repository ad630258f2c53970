"""Block sizes and the screen's precision for each kind of device. No answer depends on them."""

import dataclasses
import functools
import math

import jax

from jfqi._base.loops import power_of_two

# Below this many multiply-adds, or with this few targets or members, preparing a screen costs more than it saves.
_DIRECT_WORK = 2**22
FEW = 8


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tuning:
    """How a search is cut up.

    Attributes:
        screened: Whether to screen, or else to evaluate every pair directly.
        rows: Members or targets whose whole tables are held at once.
        targets: Targets in one matrix product; a multiple of `rows`.
        tile: Members in one matrix product.
        group: Members that share one minimum of the screen.
        tensor_cores: Whether the screen multiplies bfloat16 pieces, or else float32.
        patience: Groups opened for a target before the screen is redone in float64.
    """

    screened: bool
    rows: int
    targets: int
    tile: int
    group: int
    tensor_cores: bool
    patience: int


def tune(members: int, targets: int, shape: tuple[int, int], batch_size: int | None = None) -> Tuning:
    pairs = shape[0] * shape[1]
    on_cpu = jax.default_backend() == "cpu"
    work = members * targets * pairs
    screened = min(members, targets) > FEW and work > _DIRECT_WORK
    all_targets = power_of_two(2 * targets - 1)
    if batch_size is not None:
        rows = min(batch_size, max(members, targets))
    elif not screened:
        rows = max((2**20 if on_cpu else 2**26) // pairs, 1)
    elif on_cpu:
        rows = min(power_of_two(max(2**18 / pairs, min(2**23 / pairs, 32)), 1, 512), all_targets)
    else:
        rows = min(power_of_two(2**25 / pairs, 8, 4096), all_targets)
    # Opening a group costs group × S, and finding it costs members / group.
    group = power_of_two(2 * math.sqrt(members / shape[0]), 4, 256)
    # Smaller tiles are skipped more often, and multiply less efficiently.
    tile = power_of_two(max(members / 16, min(members / 2, 2048)), group, 4096 if on_cpu else 2**15)
    block = rows * max(min(512 if on_cpu else 4096, all_targets) // rows, 1)
    return Tuning(screened, rows, block, tile, group, _has_tensor_cores(), patience=3 if on_cpu else 8)


@functools.cache
def _has_tensor_cores() -> bool:
    """Bfloat16 products came to NVIDIA's cards with compute capability 8."""
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
