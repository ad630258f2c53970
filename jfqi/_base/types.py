"""Array types. In shapes, S counts states, A actions, N members, M targets, K outcomes, and n or m rows."""

import jax
import numpy as np
import numpy.typing
from jaxtyping import Bool, Float

EPS = float(np.finfo(np.float64).eps)

# Set-up code holds NumPy arrays where values are concrete, and JAX's under a trace.
type Array = jax.Array | np.ndarray
type ArrayLike = jax.Array | numpy.typing.ArrayLike
type Scalar = Array | np.number | float
type Flag = Array | np.bool_

type QTable = Float[Array, "S A"]
type QStack = Float[Array, "_ S A"]
type QTables = Float[Array, "... S A"]
type Values = Float[Array, "... S"]
type PairMask = Bool[Array, "S A"]
