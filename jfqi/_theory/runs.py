"""A run of FQI in the form that its analysis takes, and the error of each of its iterations."""

import dataclasses

import jax
import numpy as np

from jfqi._base import Float, record
from jfqi._base.types import QStack, QTable
from jfqi._fqi.fitter import Learner
from jfqi._fqi.fqi import fqi
from jfqi._fqi.functions import first_table
from jfqi._fqi.result import Fit, places
from jfqi._fqi.status import Status
from jfqi._model.bellman import on_allowed
from jfqi._model.counts import Counts
from jfqi._model.mdp import MDP
from jfqi._model.policy import as_policy
from jfqi._search.function_class import FunctionClass
from jfqi._theory.assumptions import Assumptions, backups_of, nearest_table, norms
from jfqi._theory.evidence import Evidence
from jfqi._theory.ladder import Path


@record
class Errors:
    """What each iteration j = 1 … k did. Norms are under ρ, and h is the member nearest to T f_{j−1}.

    Attributes:
        total: η_j = ‖f_j − T f_{j−1}‖, which is at most `estimation + approximation`.
        approximation: ‖h − T f_{j−1}‖, which no amount of data removes.
        estimation: ‖f_j − h‖.
        excess: `total`² − `approximation`², the split that always adds up. For a linear class with no ridge it is
            `estimation`².
        distance: ‖f_j − Q*‖.
        sup: sup |f_j − T f_{j−1}|, for `bounds.propagate`.
    """

    total: Float[np.ndarray, " k"]
    approximation: Float[np.ndarray, " k"]
    estimation: Float[np.ndarray, " k"]
    excess: Float[np.ndarray, " k"]
    distance: Float[np.ndarray, " k"]
    sup: Float[np.ndarray, " k"]

    @classmethod
    def of(cls, path: Path, best: QStack, aim: QTable, law: QTable) -> Errors:
        """`best` holds h for each of the path's tables."""
        (before, after), step = np.unique([path.order[:-1], path.order[1:]], axis=1, return_inverse=True)
        error = path.tables[after] - path.backups[before]
        total = norms(error, law)
        approximation = norms(best - path.backups, law)[before]
        estimation = norms(path.tables[after] - best[before], law)
        excess = np.maximum(total**2 - approximation**2, 0)
        distance = norms(path.tables - aim, law)[after]
        sup = np.abs(error).max((1, 2))
        return cls(*np.stack([total, approximation, estimation, excess, distance, sup])[:, step.ravel()])


@dataclasses.dataclass(frozen=True)
class Trial:
    """All that fixes a run but its class. `shares` is the policy that is evaluated, if any."""

    mdp: MDP
    evidence: Evidence
    first: QTable
    iterations: int
    shares: QTable | None

    def run(self, F: FunctionClass | Learner) -> tuple[Fit, Path]:
        """A run that diverges has a path that stops where it did."""
        mdp = self.mdp
        data = self.evidence.counts if isinstance(F, FunctionClass) else self.evidence.data
        fit = fqi(F, data, mdp.gamma, self.iterations, self.first, keep=True, policy=self.shares)
        tables = np.array([self.first, *(first_table(f, mdp.allowed, mdp.labels) for f in fit.iterates or ())])
        length = int(fit.steps) if fit.status == Status.DIVERGED else self.iterations
        order = np.append(np.int32(0), 1 + places(length, fit.steps, fit.steps, fit.cycle_length))
        return fit, Path(tables, backups_of(mdp, tables, self.shares), order)

    def nearest_members(self, F: FunctionClass, fit: Fit, path: Path, known: Assumptions) -> QStack:
        """h for each of the path's tables. For a stack, the closure check has found all but the first."""
        mdp = self.mdp
        if fit.path is None or known.closure is None or known.closure.nearest is None:
            return np.array([nearest_table(mdp, F, backup, self.evidence.law) for backup in path.backups])
        index = np.asarray(known.closure.nearest)[fit.path[: len(path.tables) - 1]]
        first = nearest_table(mdp, F, path.backups[0], self.evidence.law)
        return on_allowed(np.array([first, *map(F.listed().member, index)]), mdp.allowed)

    def projections(self, linear: Learner, tables: QStack, *, evenly: bool = False) -> QStack:
        """The least-squares projection of each table's backup: what unlimited data would fit, under ρ or `evenly`."""
        mdp = self.mdp
        law = self.evidence.law
        policy = None if self.shares is None else as_policy(self.shares)
        fitter = linear.bind(Counts.unlimited(mdp, None if evenly else law / law.sum()), mdp.gamma, policy)
        compiled = jax.device_put(fitter.for_loop())
        step = jax.jit(type(compiled).step)
        fits = (fitter.finish(jax.device_get(step(compiled, fitter.start(table)))) for table in tables)
        return np.array([first_table(fit, mdp.allowed, mdp.labels) for fit in fits])
