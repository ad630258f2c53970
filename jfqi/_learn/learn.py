"""The door for a person with a log: learn a policy, or load one."""

import math
from pathlib import Path

import numpy as np

from jfqi._base import Array, InputError, checks
from jfqi._base.errors import option, quoted
from jfqi._fqi.custom import Regressor
from jfqi._fqi.fitter import Learner
from jfqi._fqi.fqi import fqi
from jfqi._fqi.result import Fit
from jfqi._fqi.status import Status, is_usable
from jfqi._io.files import FilePath
from jfqi._io.summary import Log
from jfqi._learn import storage
from jfqi._learn.fingerprint import fingerprint
from jfqi._learn.fitted import FittedPolicy
from jfqi._learn.lookup import LookupPolicy
from jfqi._learn.network import ONE_NETWORK, NetworkPolicy
from jfqi._learn.out_of_bag import estimate_learned
from jfqi._learn.policy import Method, Policy, restore
from jfqi._learn.tabular import LearnedTable, learn_table
from jfqi._learn.verdict import Estimate
from jfqi._model.counts import count
from jfqi._model.data import Dataset, require_log
from jfqi._planning.planning import solve
from jfqi.regressors import KNN, MLP, CautiousMLP, Kernel, Linear, Table
from jfqi.regressors._cautious import committee_of

REGRESSORS = ("auto", "table", "knn", "kernel", "mlp")
_KINDS: dict[str, type[Policy]] = {kind.KIND: kind for kind in (LookupPolicy, NetworkPolicy)}
_KINDS[ONE_NETWORK] = NetworkPolicy

_MOST_ITERATIONS = 1_000_000
# Undiscounted values may never settle, and the user should learn so soon.
_MOST_UNDISCOUNTED_ITERATIONS = 10_000
# A network never settles. It runs until later rewards have this weight, or for this many iterations.
_LEFT_OVER = 0.05
_MOST_UNSETTLED_ITERATIONS = 300
_NOT_CROSS_FITTED = "only the defaults and the converged table are cross-fitted. Evaluate this policy on another log."
_UNBOUNDED = "The values grow without bound. Mark the endings, or use a lower gamma."


def learn(
    log: Dataset,
    gamma: float,
    *,
    regressor: str | Learner | Regressor | None = None,
    seed: int = 0,
    iterations: int | None = None,
) -> Policy:
    """Learns a policy from a log, and estimates what it is worth. `jfqi fit` calls this.

    Args:
        log: From `read_log` or `from_frame`, or any `Dataset`.
        gamma: The discount.
        regressor: By default, or with "auto", a table that allows for the log's noise if states are labels, and a
            cautious network if they are features. Or "table" for the textbook table, "knn", "kernel", "mlp", or
            any regressor that `fqi` takes. Only the defaults and the table come with an estimate.
        seed: For the folds of the estimate, and for the networks.
        iterations: Stops the textbook algorithm after this many fits. By default it runs until the values settle;
            `CautiousMLP` plans its own run; `MLP`, `Sklearn` or a regressor of your own runs until γ^k is 0.05, or
            for 300 fits.

    >>> import jfqi
    >>> log = jfqi.from_frame({"state": ["low", "low"], "action": ["buy", "sell"], "reward": [1, 0], "done": [1, 1]})
    >>> learn(log, gamma=0.9).act("low")
    'buy'
    """
    require_log(log)
    checks.require_concrete("learn runs on the host", log, gamma)
    gamma = float(checks.as_gamma(gamma))
    seed = checks.as_count("seed", seed, least=0)
    chosen = _as_regressor(regressor, log, seed)
    is_textbook = isinstance(chosen, Table) and chosen.floor is None
    if iterations is None and (chosen is None or is_textbook):
        table = learn_table(log, gamma, seed, textbook=is_textbook)
        if table.status == Status.DIVERGED:
            # The planner's own refusal names a state at fault.
            solve(Table().bind(log, gamma).counted.mdp)
            raise InputError(_UNBOUNDED)
        return _lookup(log, table, Method(_name(chosen), gamma, table.status))
    chosen = Table() if chosen is None else chosen
    fit = _iterate(chosen, log, gamma, iterations)
    method = Method(_name(chosen), gamma, fit.status, int(fit.steps))
    if log.has_features:
        return _greedy(fit, log, chosen, method)
    return _lookup(log, _tabulated(fit, log), method)


def load_policy(path: FilePath) -> Policy:
    """Reads a file that `Policy.save` or `jfqi fit --save` wrote. Nothing in the file is ever run."""
    with storage.opened(Path(path), _KINDS) as contents:
        return restore(_KINDS[contents.header["kind"]], contents)


def _as_regressor(given: str | Learner | Regressor | None, log: Dataset, seed: int) -> Learner | Regressor | None:
    """None stands for the table that allows for noise."""
    if given is not None and not isinstance(given, str):
        return given
    name = "auto" if given is None else given
    if name not in REGRESSORS:
        raise InputError(f"regressor is {name!r}; it must be one of {quoted(REGRESSORS)}, or a regressor.")
    for_features = {"auto": CautiousMLP(seed=seed), "knn": KNN(), "kernel": Kernel(), "mlp": MLP(seed=seed)}
    for_labels = {"auto": None, "table": Table(), "mlp": MLP(seed=seed)}
    choices = for_features if log.has_features else for_labels
    if name not in choices:
        needed, found = ("labels", "features") if log.has_features else ("features", "labels")
        raise InputError(
            f"{option('regressor', name)} needs states that are {needed}, but these were read as {found}. "
            f"Leave it out, or read the log with {option('states_are', needed)}."
        )
    return choices[name]


def _name(regressor: Learner | Regressor | None) -> str:
    match regressor:
        case None:
            return "noise-aware table"
        case KNN():
            return f"{regressor.k} nearest neighbours"
    names: dict[type, str] = {
        Table: "table",
        Kernel: "kernel smoother",
        MLP: "network",
        CautiousMLP: "cautious network",
    }
    return names.get(type(regressor), type(regressor).__name__)


def _iterate(regressor: Learner | Regressor, log: Dataset, gamma: float, iterations: int | None) -> Fit:
    is_cut = iterations is not None
    must_settle = not is_cut and isinstance(regressor, Table | KNN | Kernel | Linear)
    if must_settle:
        iterations = _MOST_ITERATIONS if gamma < 1 else _MOST_UNDISCOUNTED_ITERATIONS
    if iterations is None and isinstance(regressor, CautiousMLP):
        iterations = regressor.iterations(log, gamma)
    fit = fqi(regressor, log, gamma, _horizon(gamma) if iterations is None else iterations)
    if not is_usable(fit.status.code):
        raise InputError(_UNBOUNDED)
    if fit.status == Status.FLAT and not is_cut:
        raise InputError("The regressor gave every state the same values, which the log contradicts. Use another.")
    came_to_rest = fit.status == Status.TIED and fit.steps < fit.iterations and fit.cycle_length < 2
    if must_settle and not (fit.status == Status.CONVERGED or came_to_rest):
        raise InputError(
            f"The values did not settle in {int(fit.steps):,} iterations. "
            f"Use a lower {option('gamma', placeholder='G')}, "
            f"or take the values after a set number with {option('iterations', placeholder='K')}."
        )
    return fit


def _horizon(gamma: float) -> int:
    if gamma**_MOST_UNSETTLED_ITERATIONS >= _LEFT_OVER:
        return _MOST_UNSETTLED_ITERATIONS
    return math.ceil(math.log(_LEFT_OVER) / math.log(max(gamma, _LEFT_OVER)))


def _greedy(fit: Fit, log: Dataset, regressor: Learner | Regressor, method: Method) -> Policy:
    """The policy of a fit to features."""
    source = fingerprint(log, log.labels)
    if (committee := committee_of(fit)) is None or not isinstance(regressor, CautiousMLP):
        return FittedPolicy(fit.labels, Estimate(reason=_NOT_CROSS_FITTED), method, source, fit)
    found = estimate_learned(log, method.gamma, committee, regressor.seed)
    return NetworkPolicy(fit.labels, found, method, source, committee)


def _tabulated(fit: Fit, log: Dataset) -> LearnedTable:
    """Any regressor's greedy policy on the log's labels, among the actions that were tried in each state."""
    visits = np.asarray(count(log).visits, np.int64)
    acts = visits.any(1)
    q = np.where(visits > 0, fit.predict(ids=np.arange(len(visits))), -np.inf)
    action = np.where(acts, q.argmax(1), -1)
    value = np.where(acts, q.max(1), np.nan)
    fallback = int(np.bincount(action[acts]).argmax())
    return LearnedTable(action, q, value, visits, fallback, fit.status, Estimate(reason=_NOT_CROSS_FITTED))


def _lookup(log: Dataset, table: LearnedTable, method: Method) -> LookupPolicy:
    columns = log.summary.label_columns if isinstance(log, Log) else None
    return LookupPolicy(
        labels=log.labels,
        estimate=table.estimate,
        method=method,
        action=np.where(table.action >= 0, table.action, _fallbacks(log, table)).astype(np.int32),
        value=table.value,
        visits=table.visits,
        _fallback=table.fallback,
        columns=columns or ("state",),
        source=fingerprint(log, log.labels),
    )


def _fallbacks(log: Dataset, table: LearnedTable) -> Array | int:
    """Where the log knows that the fallback is barred, the allowed action that was logged most takes its place."""
    if log.allowed is None:
        return table.fallback
    is_barred = ~log.allowed[:, table.fallback] & log.allowed.any(1)
    return np.where(is_barred, np.where(log.allowed, table.visits.sum(0)[None], -1).argmax(1), table.fallback)
