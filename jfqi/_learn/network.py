"""The default policy for states that are features: a few arrays and the log's encoding, so it can be saved."""

from typing import Self

from jfqi._base import Array, Float, checks, record
from jfqi._base.loops import spoil
from jfqi._base.precision import argmax, namespace
from jfqi._fqi.regression import FeatureQ
from jfqi._learn.estimate import Estimate
from jfqi._learn.fitted import FeaturePolicy
from jfqi._learn.policy import Method
from jfqi._learn.storage import Contents, packed_labels, unpacked_labels
from jfqi.regressors._cautious import CautiousQ


@record
class NetworkPolicy(FeaturePolicy):
    """The greedy policy of a fitted `CautiousMLP`. It acts in plain NumPy."""

    KIND = "network"

    q: CautiousQ

    def choose(self, states: Array) -> Array:
        q = self._action_values(states)
        return spoil(~namespace(q).isnan(q).any(-1), argmax(q))

    def _actions(self, features: Float[Array, "m d"]) -> Array:
        return self.choose(features)

    def _values(self, features: Float[Array, "m d"]) -> Array:
        return self._action_values(features).max(-1)

    def _action_values(self, features: Float[Array, "m d"]) -> Float[Array, "m A"]:
        q = FeatureQ(self.q, self.q.tried, self.q.width)(features)
        is_known = ~namespace(q).isnan(q).any(-1)
        checks.require(is_known, lambda row: f"The network's values of states[{row}] are NaN. Learn the policy again.")
        return q

    def _contents(self) -> Contents:
        return Contents({"shape": (self.q.width, self.q.num_actions)} | packed_labels(self.labels), self.q.arrays())

    @classmethod
    def _restored(cls, contents: Contents, estimate: Estimate, method: Method) -> Self:
        q = CautiousQ.of_arrays(contents.arrays)
        if contents.header["shape"] != [q.width, q.num_actions]:
            raise ValueError("the network does not have the stated shape")
        return cls(unpacked_labels(contents.header, q.width, q.num_actions), estimate, method, q)
