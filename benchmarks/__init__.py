"""Timings beside the best peers. Each one also checks its answers."""

import os

# This would hold the peers' BLAS to an older processor's kernels. It is read when NumPy is first imported.
os.environ.pop("OPENBLAS_CORETYPE", None)
