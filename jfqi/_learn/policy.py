"""What `learn` returns, whatever the kind of log."""

import dataclasses
import functools
import math
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from jfqi._base import Array, record, static
from jfqi._base.writing import write_whole
from jfqi._fqi.status import Status
from jfqi._io.files import FilePath
from jfqi._learn import storage
from jfqi._learn.fingerprint import fingerprint
from jfqi._learn.verdict import Estimate, at_level
from jfqi._model import policy as rules
from jfqi._model.data import Dataset
from jfqi._model.labels import Labels, Names


@dataclasses.dataclass(frozen=True)
class Method:
    """How a policy was learned.

    Attributes:
        regressor: Its name, in words.
        gamma: The discount.
        status: How the run ended.
        iterations: The number of fits; None where the fixed point was solved for.
    """

    regressor: str
    gamma: float
    status: Status
    iterations: int | None = None


@record
class Policy(rules.Policy):
    """A learned policy that takes and gives the log's own labels. `learn` and `load_policy` make one.

    It goes wherever jfqi takes a policy, and is matched to the model or log by label.

    Attributes:
        labels: Those of the log.
        estimate: Its value, and its gain over the logged behaviour, as the log that it came from suggests them.
        method: The regressor, the discount, and how the run ended.
        source: The log's checksum.
    """

    KIND: ClassVar[str]

    labels: Labels = static()
    estimate: Estimate = static()
    method: Method = static()
    source: str = static()

    def __repr__(self) -> str:
        return f"Policy: {self.method.regressor} at gamma {self.method.gamma:.10g}\n{self.estimate!r}"

    @abstractmethod
    def act(self, rows: Any, *, exact_labels: bool = False) -> Any:
        """The label of each row's action: an array, or for a single row the label alone.

        Args:
            rows: State labels, or a frame, a dict of columns or a list of dicts with the log's state columns.
                One label, or one dict of cells, is a single row. Whole numbers are labels, never ids. For features,
                an array `[m, d]` or one vector takes the place of labels.
            exact_labels: Whether a label or category that only resembles one of the log's is a new one. Otherwise
                07 is 7, and Low for low is refused.
        """

    @abstractmethod
    def values(self, rows: Any, *, exact_labels: bool = False) -> Any:
        """The estimated return from each row's state on; NaN in a state that the log never acts in."""

    def save(self, path: FilePath) -> None:
        """Writes the whole policy to one file, which `load_policy` reads. After a failure, an older file is intact."""
        write_whole({Path(path): self.write})

    def write(self, path: Path) -> None:
        # For callers that replace several files at once. Without a docstring, it stays out of the manual.
        own = self._contents()
        common = {"kind": self.KIND, "method": vars(self.method), "estimate": vars(self.estimate), "log": self.source}
        storage.write(path, own._replace(header=common | own.header))

    def was_learned_from(self, log: Dataset) -> bool:
        return self.source.startswith(f"{len(log)}-") and fingerprint(log, self.labels) == self.source

    def own_estimate(self, log: Dataset, gamma: float, delta: float) -> Estimate | None:
        # On the log that chose it, only the cross-fitted estimate is honest. None for any other log.
        if not self.was_learned_from(log):
            return None
        if gamma != self.method.gamma:
            reason = f"the policy was learned from this log at gamma {self.method.gamma:.10g}. Use another log."
            return Estimate(delta=delta, reason=reason, start=self.estimate.start)
        return self.estimate if delta == self.estimate.delta else at_level(self.estimate, delta)

    @abstractmethod
    def _contents(self) -> storage.Contents:
        """What a file holds for this kind, beside the method and the estimate."""

    @classmethod
    def _restored(cls, contents: storage.Contents, estimate: Estimate, method: Method, source: str) -> Self:
        """The inverse of `_contents`, for a kind that can be saved."""
        raise NotImplementedError

    def _named(self, actions: Array, is_single: bool) -> Any:
        names = self.labels.actions
        if is_single:
            return names[actions[0]]
        return self._action_labels[actions] if names else actions

    @functools.cached_property
    def _action_labels(self) -> np.ndarray:
        return label_array(self.labels.actions)


def label_array(names: Names) -> np.ndarray:
    """Numbers of one type make an array of numbers. Any other labels stay the objects that they are."""
    if set(map(type, names)) in ({int}, {float}) and all(abs(label) < 2**63 for label in names):
        return np.array(names.labels)
    return np.fromiter(names, object, len(names))


def restore(kind: type[Policy], contents: storage.Contents) -> Policy:
    """Entries that a later jfqi added to the method or the estimate are passed over."""
    how = contents.header["method"]
    method = Method(str(how["regressor"]), float(how["gamma"]), Status(how["status"]), how["iterations"])
    saved = contents.header["estimate"]
    fields = {field.name: saved[field.name] for field in dataclasses.fields(Estimate) if field.name in saved}
    for name, value in fields.items():
        if Estimate.__annotations__[name] is float:
            fields[name] = math.nan if value is None else float(value)
    return kind._restored(contents, Estimate(**fields), method, str(contents.header.get("log", "")))
