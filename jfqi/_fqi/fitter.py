"""What plugs into the FQI loop."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jfqi._base import Array, ArrayLike, Flag, Float, InputError, Int, Scalar, record, static
from jfqi._fqi.functions import QFunction, QLike
from jfqi._fqi.status import Status
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.policy import Policy

if TYPE_CHECKING:
    from jfqi._fqi.loop import Run


@record
class Rules:
    """What the loop must know of a fitter to decide when to stop.

    Attributes:
        valid: False if traced input was bad.
        contraction: A bound on the factor by which a step scales sup-norm distances, or inf if none is known.
            None for a finite class, whose iterates must repeat.
        memory: How many past iterates to search for a repeat.
        is_local: Whether a fitted value is rounded only in proportion to the values that it averages.
        is_indexed: Whether an iterate's identity is its index in a stack.
    """

    valid: Flag
    contraction: Scalar | None
    memory: int = static()
    is_local: bool = static(default=True)
    is_indexed: bool = static(default=False)


class Fitter[Iterate](ABC):
    """A class or a regressor, bound to one log and one γ. It is a pytree, as is an iterate, and runs with x64 on."""

    @property
    @abstractmethod
    def rules(self) -> Rules: ...

    @abstractmethod
    def start(self, init: QLike | None) -> Iterate:
        """f₀; the zero function if `init` is None."""

    @abstractmethod
    def step(self, iterate: Iterate) -> Iterate:
        """f_k from f_{k−1} alone."""

    @abstractmethod
    def watch(self, iterate: Iterate) -> Float[Array, "..."]:
        """The values whose largest change is the residual. They are finite unless the run has failed."""

    @abstractmethod
    def finish(self, iterate: Iterate) -> QFunction: ...

    @property
    def is_traceable(self) -> bool:
        """If not, the loop runs in Python."""
        return True

    def contraction(self) -> float:
        """As in `Rules`, but worked out even where that takes long."""
        factor = self.rules.contraction
        return np.inf if factor is None else float(factor)

    def identity(self, iterate: Iterate) -> Int[Array, ""]:
        """An int64 that equal iterates share, and others do not."""
        return fingerprint(self.watch(iterate))

    def for_loop(self) -> Fitter[Iterate]:
        """A copy without the parts that only `start` and `finish` need, so that more runs share a compilation."""
        return self

    def shortcut(self, first: Iterate, iterations: int, tolerance: Array | None) -> Iterate:
        """A later start that leads to the same answer."""
        return first

    def at_rest(self, iterate: Iterate, converged: Flag) -> Iterate:
        """The last iterate, or a better fixed point if the run has `converged` where there are several."""
        return iterate

    def diverges(self, run: "Run") -> Flag:
        """Whether a run that used all its iterations is on its way to infinity."""
        return np.False_

    def degeneracy(self, iterate: Iterate, data: Dataset) -> Status | None:
        """`FLAT` or `TIED`, if a concrete run's last iterate ignores what the log shows to matter."""
        return None

    def explain_failure(self) -> None:
        """Raises with the cause, after a concrete run has ended as invalid."""
        raise InputError("The values overflow float64; scale the rewards down.")


class Learner(ABC):
    """A regressor that sets itself up once for a whole run, as the built-in ones do."""

    @abstractmethod
    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> Fitter:
        """The fitter for one log. With a `policy`, its mean takes the place of the max in the targets."""


def scramble(bits: Array, counter: Array) -> Array:
    """Output number `counter` of SplitMix64 seeded with `bits`; all are uint64."""
    mixed = bits + counter * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed


@jax.jit
def fingerprint(values: Array) -> Int[Array, ""]:
    """A 64-bit hash of an array's values."""
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values).astype(jnp.float64).ravel(), jnp.uint64)
    return lax.bitcast_convert_type(scramble(bits, jnp.arange(1, bits.size + 1, dtype=jnp.uint64)).sum(), jnp.int64)
