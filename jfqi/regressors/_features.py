"""Features of states: tiles, radial bumps, and the checked, scaled points that every regressor reads."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Float, InputError, Int, checks, record, static
from jfqi._base.precision import dot, namespace, widen
from jfqi._fqi.functions import Lookup
from jfqi._fqi.regression import Chain, Function, RowBackup, as_rows
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy
from jfqi.regressors._scaling import LINEAR_REACH, Scaled, fences

MAX_FEATURES = 2**12
MAX_ENTRIES = 2**29
_DEFAULT_TILES = 1024


def product(left: Array, right: Array) -> Array:
    return np.asarray(left) @ np.asarray(right) if namespace(left, right) is np else dot(left, right)


def require_size(rows: int, width: int) -> None:
    mend = "Use fewer features; for plain state ids, use Table()."
    checks.require_at_most("The number of features", width, MAX_FEATURES, mend)
    checks.require_at_most(f"{rows:,} × {width:,} entries", rows * width, MAX_ENTRIES, mend)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Tile coding: shifted grids over the range of the log, with one indicator for each cell.

    Args:
        tilings: The number of grids.
        tiles: Cells along each feature, in each grid. By default as many as keep the total near 1000.
            A feature's outliers get one more cell on their side.
    """

    tilings: int = 8
    tiles: int | None = None

    def adapt(self, states: Float[np.ndarray, "n d"]) -> TileCode:
        tilings = checks.as_count("tilings", self.tilings)
        varying = np.flatnonzero((states != states[:1]).any(0))
        columns = states.T[varying]
        ends = np.reshape([fences(column) for column in columns], (-1, 2))
        columns = np.clip(columns, ends[:, :1], ends[:, 1:])
        default = int(np.clip((_DEFAULT_TILES / tilings) ** (1 / max(len(varying), 1)), 2, 8))
        tiles = default if self.tiles is None else checks.as_count("tiles", self.tiles, least=2)
        fenced = np.isfinite(ends.T)
        strides = np.cumprod([1.0, *(tiles + fenced.sum(0))])
        mend = "Use fewer, or Radial(), whose size does not depend on the dimension."
        checks.require_at_most("The number of tiles", tilings * strides[-1], MAX_FEATURES, mend)
        # Odd multiples keep the shifts off the diagonal.
        shift = np.outer(np.arange(tilings), 2 * np.arange(len(varying)) + 1) % tilings / tilings
        stride = strides[:-1].astype(np.int32)
        return TileCode(varying, columns.min(1), np.ptp(columns, 1), fenced, shift, stride, tiles, int(strides[-1]))


@record
class TileCode:
    """`fenced` tells which features have outliers below and above. Each tiling has this many `cells`."""

    varying: Int[Array, " d"]
    low: Float[Array, " d"]
    span: Float[Array, " d"]
    fenced: Bool[Array, "2 d"]
    shift: Float[Array, "tilings d"]
    stride: Int[Array, " d"]
    tiles: int = static()
    cells: int = static()

    @np.errstate(over="ignore")
    def active(self, states: Array) -> Int[Array, "m tilings"]:
        """The one feature of each tiling that is 1."""
        xp = namespace(self, states)
        index = xp.tile(np.arange(len(self.shift), dtype=np.int32)[:, None] * self.cells, (1, len(states)))
        for axis, column in enumerate(xp.asarray(states).T[self.varying]):
            below, above = self.fenced[:, axis]
            unit = (column - self.low[axis]) / self.span[axis]
            cell = (xp.clip(unit, 0, 1)[None] * (self.tiles - 1) + self.shift[:, axis, None]).astype(np.int32)
            cell = xp.where((below & (unit < -1))[None], self.tiles, xp.minimum(cell, self.tiles - 1))
            cell = xp.where((above & (unit > 2))[None], self.tiles + below.astype(np.int32), cell)
            index += cell * self.stride[axis]
        return index.T

    def sparse(self, states: Array) -> Any:
        """The features as a SciPy array."""
        from scipy.sparse import csr_array

        active = self.active(states).ravel()
        starts = np.arange(0, len(active) + 1, len(self.shift))
        return csr_array((np.ones(len(active)), active, starts), shape=(len(states), len(self.shift) * self.cells))

    def __call__(self, states: Array) -> Float[Array, "m width"]:
        require_size(len(states), len(self.shift) * self.cells)
        is_active = self.active(states)[..., None] % self.cells == np.arange(self.cells)[None, None]
        return is_active.reshape(len(states), -1).astype(np.float64)


@dataclasses.dataclass(frozen=True)
class Radial:
    """Gaussian bumps that sum to 1, centred on states of the log that lie far apart.

    Args:
        centres: The number of bumps; fewer if the log has fewer distinct states.
        width: Their standard deviation, in units of the distance between neighbouring centres.
    """

    centres: int = 100
    width: float = 0.5

    def adapt(self, states: Float[np.ndarray, "n d"]) -> RadialCode:
        count = checks.as_count("centres", self.centres)
        width = checks.as_scalar("width", self.width, 0, ends=False)
        require_size(len(states), count)
        scaled = Scaled.to(states, reach=1)
        columns = np.ascontiguousarray(scaled(states).T[: states.shape[1]])
        chosen = [np.square(columns).sum(0).argmin()]
        gaps = np.square(columns - columns[:, chosen]).sum(0)
        spacing = 1.0
        while len(chosen) < count and gaps.max() > 0:
            chosen.append(gaps.argmax())
            spacing = np.sqrt(gaps.max())
            gaps = np.minimum(gaps, np.square(columns - columns[:, chosen[-1:]]).sum(0))
        return RadialCode(scaled, columns[:, chosen], np.array(width * spacing))


@record
class RadialCode:
    scaled: Scaled
    centres: Float[Array, "d width"]
    width: Float[Array, ""]

    def __call__(self, states: Array) -> Float[Array, "m width"]:
        xp = namespace(self, states)
        points, excess = xp.split(self.scaled(states), [states.shape[1]], 1)
        # |x|² is the same for every centre, and cancels when the bumps are scaled to sum to 1.
        closeness = product(points, self.centres) - (self.centres**2).sum(0)[None] / 2
        bumps = xp.exp((closeness - closeness.max(1, keepdims=True)) / self.width**2)
        bumps /= bumps.sum(1, keepdims=True)
        return xp.concatenate([bumps, excess], 1) if excess.size else bumps


type Features = Tiles | Radial | Callable[[Array], ArrayLike] | ArrayLike | None


@record
class _Given:
    """A user's function of states, or with None the states themselves. Neither side sees the other's arrays."""

    function: Callable[[Array], ArrayLike] | None = static()

    def __call__(self, states: Array) -> Array:
        if self.function is None:
            return widen(states)
        points = checks.as_numbers("What features returns", self.function(states.copy()), np.float64)
        if points.ndim not in (2, 3) or len(points) != len(states) or points.size == 0:
            raise InputError(f"For {len(states)} states, features returns shape {points.shape}, not [m, d].")
        checks.require_finite("features(states)", points)
        return points.copy()


def feature_map(features: Features, data: Dataset, num_states: int) -> Function:
    """What a user's `features` stand for on this log."""
    match features:
        case None if data.has_features:
            return _Given(None)
        case None:
            require_size(len(data), num_states)
            return Lookup(np.eye(num_states))
        case type():
            raise InputError(f"features is a class; pass an instance, {features.__name__}().")
        case Tiles() | Radial() if data.has_features:
            return features.adapt(np.asarray(data.state, np.float64))
        case Tiles() | Radial():
            raise InputError(f"{type(features).__name__} needs states that are feature vectors, not ids.")
    if callable(features):
        return _Given(features)
    table = checks.as_numbers("features", features, np.float64)
    if data.has_features or table.ndim not in (2, 3) or len(table) < num_states or table.size == 0:
        raise InputError(
            f"features has shape {table.shape}. It must be a function of states, or for a log of ids a "
            "table [S, d] with a row for every state."
        )
    checks.require_finite("features", table)
    return Lookup(table.copy())


class Encoded(NamedTuple):
    """A log as a regressor reads it.

    Attributes:
        encoder: From states to points.
        points: Those of the log's states.
        onward: Those of its next states.
        is_outlier: Whether a row's state has an outlier.
    """

    backup: RowBackup
    encoder: Chain
    points: Float[Array, "n d"]
    action: Int[Array, " n"]
    onward: Float[Array, "n d"]
    is_outlier: Bool[Array, " n"]

    @classmethod
    def of(
        cls,
        data: Dataset | Counts,
        policy: Policy | None,
        features: Features,
        *,
        scale: bool = True,
        reach: float = LINEAR_REACH,
    ) -> Encoded:
        """Ids without features become indicators, which are never scaled."""
        data = as_rows(data)
        backup = RowBackup.of(data, policy, generalises=features is not None)
        stages = [feature_map(features, data, len(backup.tried))]
        points = stages[0](data.state)
        onward = stages[0](backup.next_state)
        if points.ndim != 2:
            raise InputError("Only Linear takes features of a state and an action; give d features for each state.")
        width = points.shape[1]
        if scale and (data.has_features or features is not None):
            stages.append(Scaled.to(points, onward, reach=reach))
            points = stages[1](points)
            onward = stages[1](onward)
        return cls(backup, Chain(tuple(stages)), points, data.action, onward, np.any(points[:, width:], axis=1))
