"""The default policy for states that are features: a few arrays and the log's encoding, so it can be saved."""

from typing import Self

import numpy as np

from jfqi._base import Array, Float, record
from jfqi._fqi.regression import FeatureQ
from jfqi._learn.fitted import FeaturePolicy
from jfqi._learn.policy import Method
from jfqi._learn.storage import Contents, packed_labels, unpacked_labels
from jfqi._learn.verdict import Estimate
from jfqi.regressors._committee import Committee

# The kind of file that holds a single network, whose arrays have no axis for the members.
ONE_NETWORK = "network"


@record
class NetworkPolicy(FeaturePolicy):
    """The greedy policy of a fitted `CautiousMLP`. It acts in plain NumPy."""

    KIND = "networks"

    q: Committee

    def action_values(self, features: Float[Array, "m d"]) -> Float[Array, "m A"]:
        return FeatureQ(self.q, self.q.tried, self.q.width)(features)

    def _contents(self) -> Contents:
        return Contents({"shape": (self.q.width, self.q.num_actions)} | packed_labels(self.labels), self.q.arrays())

    @classmethod
    def _restored(cls, contents: Contents, estimate: Estimate, method: Method, source: str) -> Self:
        header, arrays = contents
        if header["kind"] == ONE_NETWORK:
            members = {name: part[None] for name, part in arrays.items() if name == "scale" or name.startswith("q")}
            arrays = arrays | members | {"narrowing": np.zeros(1)}
        q = Committee.of_arrays({"distrust": np.zeros(1)} | arrays)
        if header["shape"] != [q.width, q.num_actions]:
            raise ValueError("the network does not have the stated shape")
        return cls(unpacked_labels(header, q.width, q.num_actions), estimate, method, source, q)
