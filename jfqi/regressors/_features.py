"""Features of states: tiles, radial bumps, and the checked, scaled inputs that every regressor reads."""

import dataclasses
from typing import Any

import numpy as np

from jfqi._base import Array, InputError, checks, record, static
from jfqi._base.precision import dot, namespace
from jfqi._fqi.regression import Rows
from jfqi._model.data import Dataset

MAX_FEATURES = 2**12
MAX_ENTRIES = 2**29
_DEFAULT_TILES = 1024


def product(left: Array, right: Array) -> Array:
    return np.asarray(left) @ np.asarray(right) if namespace(left, right) is np else dot(left, right)


def require_size(rows: int, width: int) -> None:
    if width > MAX_FEATURES or rows * width > MAX_ENTRIES:
        raise InputError(
            f"{rows:,} rows of {width:,} features are over the limit of {MAX_FEATURES:,} features or "
            f"{MAX_ENTRIES:,} entries. Use fewer features; for plain state ids, use Table()."
        )


@record
class Scaled:
    """Each feature moved and scaled to mean 0 and variance 1 on the log. A constant one becomes 0."""

    centre: Array
    factor: Array

    @classmethod
    def to(cls, points: Array) -> "Scaled":
        low, span = points.min(0, keepdims=True), np.ptp(points, axis=0, keepdims=True)
        # Squares of the raw features could overflow or underflow.
        unit = (points - low) / np.where(span > 0, span, 1)
        spread = unit.std(0, keepdims=True) * span
        return cls(low + unit.mean(0, keepdims=True) * span, (span > 0) / np.where(span > 0, spread, 1))

    def __call__(self, points: Array) -> Array:
        return (points - self.centre) * self.factor


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Tile coding: shifted grids over the range of the log, with one indicator for each cell.

    Args:
        tilings: The number of grids.
        tiles: Cells along each feature, in each grid. By default as many as keep the total near 1000.
    """

    tilings: int = 8
    tiles: int | None = None

    def adapt(self, states: Array) -> "TileCode":
        tilings, span = checks.as_count("tilings", self.tilings), np.ptp(states, axis=0)
        varying = np.flatnonzero(span)
        default = int(np.clip((_DEFAULT_TILES / tilings) ** (1 / max(len(varying), 1)), 2, 8))
        tiles = default if self.tiles is None else checks.as_count("tiles", self.tiles, least=2)
        width = tilings * tiles ** len(varying)
        if width > MAX_FEATURES:
            raise InputError(
                f"{tilings} tilings of {tiles}^{len(varying)} tiles are over the limit of {MAX_FEATURES:,} features. "
                "Use fewer, or Radial(), whose size does not depend on the dimension."
            )
        # Odd multiples keep the shifts off the diagonal.
        shift = np.outer(np.arange(tilings), 2 * np.arange(len(varying)) + 1) % tilings / tilings
        return TileCode(varying, states.min(0)[varying], span[varying], shift, tiles, width)


@record
class TileCode:
    varying: Array
    low: Array
    span: Array
    shift: Array
    tiles: int = static()
    width: int = static()

    def active(self, states: Array) -> Array:
        """The one feature of each tiling that is 1, `[m, tilings]`."""
        xp, (tilings, dimension) = namespace(self, states), self.shift.shape
        unit = xp.clip((states[:, self.varying] - self.low[None]) / self.span[None], 0, 1)
        cell = xp.minimum((unit[:, None] * (self.tiles - 1) + self.shift[None]).astype(np.int32), self.tiles - 1)
        within = (cell * self.tiles ** np.arange(dimension, dtype=np.int32)[None, None]).sum(-1, dtype=np.int32)
        return within + np.arange(tilings, dtype=np.int32)[None] * (self.width // tilings)

    def __call__(self, states: Array) -> Array:
        require_size(len(states), self.width)
        within = self.active(states) % (self.width // len(self.shift))
        cells = np.arange(self.width // len(self.shift))[None, None]
        return (within[..., None] == cells).reshape(len(states), -1).astype(np.float64)


@dataclasses.dataclass(frozen=True)
class Radial:
    """Gaussian bumps that sum to 1, centred on states of the log that lie far apart.

    Args:
        centres: The number of bumps; fewer if the log has fewer distinct states.
        width: Their standard deviation, in units of the distance between neighbouring centres.
    """

    centres: int = 100
    width: float = 0.5

    def adapt(self, states: Array) -> "RadialCode":
        count, width = checks.as_count("centres", self.centres), as_positive("width", self.width)
        require_size(len(states), count)
        scaled = Scaled.to(states)
        points = scaled(states)
        chosen, spacing = [np.square(points).sum(1).argmin()], 1.0
        gaps = np.square(points - points[chosen]).sum(1)
        while len(chosen) < count and gaps.max() > 0:
            chosen.append(gaps.argmax())
            spacing = np.sqrt(gaps.max())
            gaps = np.minimum(gaps, np.square(points - points[chosen[-1:]]).sum(1))
        return RadialCode(scaled, points[chosen], np.float64(width * spacing))


@record
class RadialCode:
    scaled: Scaled
    centres: Array
    width: Array

    def __call__(self, states: Array) -> Array:
        # |x|² is the same for every centre, and cancels when the bumps are scaled to sum to 1.
        closeness = product(self.scaled(states), self.centres.T) - (self.centres**2).sum(1)[None] / 2
        bumps = namespace(closeness).exp((closeness - closeness.max(1, keepdims=True)) / self.width**2)
        return bumps / bumps.sum(1, keepdims=True)


@record
class _Lookup:
    table: Array

    def __call__(self, ids: Array) -> Array:
        return namespace(self, ids).asarray(self.table)[ids]


@record
class _Given:
    function: Any = static()

    def __call__(self, states: Array) -> Array:
        points = checks.as_numbers("What features returns", self.function(states), np.float64)
        if points.ndim != 2 or len(points) != len(states) or points.shape[1] == 0:
            raise InputError(f"For {len(states)} states, features returns shape {points.shape}, not [m, d].")
        checks.require_finite("features(states)", points)
        return points


@record
class Encoder:
    """States to the points that a regressor reads, `[m, d]`: its features if any, then its scaling if any."""

    features: Any
    scaled: Scaled | None

    def __call__(self, states: Array) -> Array:
        points = states.astype(np.float64, copy=False) if self.features is None else self.features(states)
        return points if self.scaled is None else self.scaled(points)


def prepare(features: Any, data: Dataset, policy: Any, *, scale: bool) -> tuple[Rows, Encoder]:
    """The rows of a log and the encoder of its states. Ids without features become indicators, unscaled."""
    rows = Rows.of(data, policy, generalises=features is not None)
    if features is None and not data.has_features:
        require_size(len(data), len(rows.tried))
        return rows, Encoder(_Lookup(np.eye(len(rows.tried))), None)
    if isinstance(features, type):
        raise InputError(f"features is a class; pass an instance, {features.__name__}().")
    if hasattr(features, "adapt"):
        if not data.has_features:
            raise InputError(f"{type(features).__name__} needs states that are feature vectors, not ids.")
        features = features.adapt(np.asarray(data.state, np.float64))
    elif callable(features):
        features = _Given(features)
    elif features is not None:
        table = checks.as_numbers("features", features, np.float64)
        if data.has_features or table.ndim != 2 or len(table) < len(rows.tried) or table.size == 0:
            raise InputError(
                f"features has shape {table.shape}. It must be a function of states, or for a log of ids a "
                "table [S, d] with a row for every state."
            )
        checks.require_finite("features", table)
        features = _Lookup(table.copy())
    plain = Encoder(features, None)
    return rows, Encoder(features, Scaled.to(plain(data.state))) if scale else plain


def as_positive(name: str, value: Any) -> float:
    number = checks.as_numbers(name, value, np.float64)
    if number.ndim or not 0 < number < np.inf:
        raise InputError(f"{name} must be one positive number; got {value!r}.")
    return float(number)
