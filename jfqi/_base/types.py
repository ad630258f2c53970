"""Array types. In shapes, S counts states, A actions, N members, M targets, K outcomes, and n or m rows."""

from typing import TypeAlias

import jax
import numpy as np
import numpy.typing
from jaxtyping import Bool, Float

EPS = float(np.finfo(np.float64).eps)

# Set-up code holds NumPy arrays where values are concrete, and JAX's under a trace.
Array: TypeAlias = jax.Array | np.ndarray
ArrayLike: TypeAlias = jax.Array | numpy.typing.ArrayLike
Scalar: TypeAlias = Array | np.number | float
Flag: TypeAlias = Array | np.bool_

QTable: TypeAlias = Float[Array, "S A"]
QStack: TypeAlias = Float[Array, "_ S A"]
QTables: TypeAlias = Float[Array, "... S A"]
Values: TypeAlias = Float[Array, "... S"]
PairMask: TypeAlias = Bool[Array, "S A"]
