"""Neural fitted Q-iteration that keeps to the actions which the log supports."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jfqi._base import Array, ArrayLike, Bool, Float, InputError, Int, Scalar, checks, record
from jfqi._base.errors import option
from jfqi._base.loops import map_blocks, window
from jfqi._base.precision import in_float64
from jfqi._fqi.fitter import Fitter, Learner, Rules
from jfqi._fqi.functions import QFunction, QLike, first_values
from jfqi._fqi.regression import FeatureQ, RowBackup, as_rows
from jfqi._fqi.result import Fit
from jfqi._model.counts import Counts
from jfqi._model.data import Dataset
from jfqi._model.distinct import Distinct
from jfqi._model.policy import Policy
from jfqi._model.units import Units
from jfqi.regressors._committee import Committee, action_values, disagreement, gaps, in_blocks, narrowed, soft_shares
from jfqi.regressors._density import balanced_pool
from jfqi.regressors._features import require_size
from jfqi.regressors._glitches import Leaps, missing
from jfqi.regressors._network import Layers, Network, first_layers, possible_returns, squared_error
from jfqi.regressors._smooth import Squashed, descend
from jfqi.regressors._support import BATCH_SIZE, clone, rarity

MEMBERS = 3
# A log of this many rows gets the charge of one residual for each unit of rarity, and none gets more than twice that.
_CHARGED_ROWS = 45_000
_MOST_CHARGE = 2
# Even an exact fit leaves ties to the behaviour.
_LEAST_RESIDUAL = 1e-3
# Advantage learning: each target loses this share of its action's gap, which widens the gaps beside the fit's error.
_WIDENING = 0.5
# The max over noisy values is too high, and raises the noise in turn. So the backup takes a softmax, whose temperature
# is this many standard deviations of the members' disagreement on the gaps.
_SOFTNESS = 2
# A residual does not show that a rare action's few rows were learned by heart. The charge adds this many disagreements.
_DISTRUST = 3
_BALANCE = 1.5
_LEAST_WEIGHT = 0.01
# After this share of the run, the density ignores features whose weights are shorter than this share of the longest.
_REBALANCED = 0.25
_LEAST_RELEVANCE = 0.2
_DESCENT = {"learning_rate": 0.02, "sparsity": 0.03}
_ITERATIONS = (100, 3000)
_LEAST_STEPS = 20
_MOST_ENTRIES = 2**28
_PROBES = 256
_BLOCK = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class CautiousMLP(Learner):
    """The mean of three networks for Q, less a charge on actions that the behaviour seldom took there.

    `learn` uses it for features. Each network is fitted to two thirds of the episodes, and backs up the mean of all
    three. The charge is the fit's root mean square residual times 1 / √(n μ(a | s)), up to a constant, so it has the
    units of the rewards and fades as the log grows. One more network estimates μ. One learning rate falls over the
    whole run, so give `fqi` the number of iterations that `iterations` returns.

    Args:
        hidden: The width of each hidden layer, in all the networks.
        steps: Gradient steps of each network for Q, in the whole run.
        caution: Multiplies the charge.
        seed: For the thirds, the first weights and the batches.
    """

    hidden: tuple[int, ...] = (64, 64)
    _: dataclasses.KW_ONLY
    steps: int = 10_000
    caution: float = 1.0
    seed: int = 0

    @staticmethod
    def iterations(data: Dataset, gamma: float) -> int:
        """Enough for γ^k to fall to 5%, or to last five mean episodes if that is less; from 100 to 3,000."""
        episodes = 5 * len(data) / max(data.done.sum(), 1)
        return math.ceil(np.clip(min(episodes, 3 / max(1 - gamma, 1e-9)) - 1e-6, *_ITERATIONS))

    def bind(self, data: Dataset | Counts, gamma: ArrayLike, policy: Policy | None = None) -> Fitter:
        gamma = checks.as_gamma(gamma)
        data = as_rows(data)
        checks.require_concrete("CautiousMLP plans its run from gamma", gamma)
        if not data.has_features:
            raise InputError("CautiousMLP needs states that are features. For labels, use `learn`, Table() or MLP().")
        if gamma == 1 and data.reward.any() and not data.done.any():
            mend = f"Mark the endings, or use a lower {option('gamma', placeholder='G')}."
            raise InputError(f"No episode of the log ends, so at gamma 1 its rewards add up for ever. {mend}")
        hidden = [checks.as_count("hidden", width) for width in np.atleast_1d(self.hidden)]
        caution = checks.as_scalar("caution", self.caution, 0)
        seed = checks.as_count("seed", self.seed, least=0)
        iterations = self.iterations(data, float(gamma))
        steps = max(checks.as_count("steps", self.steps) // iterations, _LEAST_STEPS)
        backup = RowBackup.of(data, policy)
        require_size(*data.state.shape)
        entries = steps * BATCH_SIZE * (data.state.shape[1] + backup.num_actions)
        checks.require_at_most("The entries in one iteration's batches", entries, _MOST_ENTRIES, "Take fewer steps.")

        distinct = Distinct.of(data)
        squash = Squashed.to(distinct.states)
        points = squash(distinct.states)
        rng = np.random.default_rng(seed)
        widths = [points.shape[1], *hidden]
        behaviour = clone(points[distinct.state], data.action, [*widths, backup.num_actions], rng)
        is_missing = missing(data, distinct.states, points)
        fold = Units.of(distinct.as_ids(data)).folds(MEMBERS, seed)
        # A policy that is evaluated chooses nothing, so there is nothing to charge or to widen.
        chooses = policy is None
        plan = _Plan(
            gamma=gamma,
            limits=possible_returns(backup, gamma),
            tried=backup.tried,
            charge=np.float64(caution * chooses * min((_CHARGED_ROWS / len(data)) ** 0.5, _MOST_CHARGE)),
            distrust=np.float64(caution * chooses * _DISTRUST),
            widening=np.float64(_WIDENING * chooses),
            planned=np.int32(steps * iterations),
            probes=points[distinct.next_state[rng.integers(len(data), size=_PROBES)]],
        )
        return _Training(
            plan=plan,
            backup=backup,
            action=data.action,
            distinct=distinct,
            points=points,
            rarity=in_blocks(partial(rarity, behaviour), points),
            is_blurred=is_missing.sum(1) > 0,
            leaps=Leaps.of(data, distinct, is_missing & chooses, float(gamma)),
            fold=fold,
            first=[first_layers(rng, [*widths, 1 + backup.num_actions]) for _ in range(MEMBERS)],
            squash=squash,
            behaviour=behaviour,
            steps=steps,
            seed=seed,
        )


def committee_of(fit: Fit) -> Committee | None:
    match fit.function.model:
        case FeatureQ(function=Committee() as found):
            return found
    return None


def _pool_without(pool: Int[Array, " _"], held_out: Bool[Array, " n"], action: Int[Array, " n"]) -> Int[Array, " _"]:
    """An action whose rows are all held out keeps them, since a network cannot guess its value."""
    is_used = ~held_out | (np.bincount(action, ~held_out) == 0)[action]
    return pool[is_used[pool]]


@record
class _Plan:
    """What each compiled fit reads. The run has `planned` gradient steps, and is watched at the `probes`."""

    gamma: Scalar
    limits: Float[Array, " 2"]
    tried: Bool[Array, " A"]
    charge: Scalar
    distrust: Scalar
    widening: Scalar
    planned: Scalar
    probes: Float[Array, "_ d"]


class _Member(NamedTuple):
    """A network, the charge for each unit of rarity, and its values at the probes."""

    network: Network
    charge: Scalar
    watched: Float[Array, "_ A"]


class _Iterate(NamedTuple):
    """Each member draws row numbers from its pool. `first_q` holds f₀ at the next states, until the first fit."""

    members: list[_Member]
    fits: int
    pools: list[Int[Array, " _"]]
    first_q: Float[Array, "n A"] | None


class _Rows(NamedTuple):
    """The batches of one fit, end to end, with their `Leaps`. `offset` is added to the network's next values."""

    backup: RowBackup
    earlier: Float[Array, " m"]
    discount: Float[Array, " m"]
    is_blurred: Bool[Array, " m"]
    points: Float[Array, "m d"]
    action: Int[Array, " m"]
    onward: Float[Array, "m d"]
    rarity: Float[Array, "m A"]
    offset: Float[Array, "m A"]


@dataclasses.dataclass(frozen=True)
class _Training(Fitter[_Iterate]):
    """Targets are made only for the rows that a fit draws, so its cost does not depend on the length of the log.

    Attributes:
        points: The distinct states, squashed.
        rarity: That of each action in them.
        is_blurred: Whether they have a blank or a sentinel.
        fold: The member that is not fitted to each row.
        steps: Gradient steps in each fit.
    """

    plan: _Plan
    backup: RowBackup
    action: Int[Array, " n"]
    distinct: Distinct
    points: Float[Array, "m d"]
    rarity: Float[Array, "m A"]
    is_blurred: Bool[Array, " m"]
    leaps: Leaps
    fold: Int[Array, " n"]
    first: list[Layers]
    squash: Squashed
    behaviour: Layers
    steps: int
    seed: int

    @property
    def is_traceable(self) -> bool:
        return False

    @property
    def rules(self) -> Rules:
        return Rules(np.True_, np.float64(np.inf), memory=1, is_local=False)

    def start(self, init: QLike | None) -> _Iterate:
        backup = self.backup
        first_q = first_values(init, backup.next_state.copy(), backup.labels, backup.playable, backup.tried.shape)
        watched = np.zeros((_PROBES, backup.num_actions))
        networks = [Network.of(layers, np.zeros(2, np.uint32), action_values) for layers in self.first]
        members = [_Member(network, np.float64(0), watched) for network in networks]
        return _Iterate(members, 0, self._pools(self.points), first_q)

    def step(self, iterate: _Iterate) -> _Iterate:
        # A gradient step is too small to share among cores, but the members are independent.
        with ThreadPoolExecutor(MEMBERS) as threads:
            members = list(threads.map(partial(self._refitted, iterate), range(MEMBERS)))
        pools = iterate.pools
        if iterate.fits == int(_REBALANCED * self.plan.planned / self.steps):
            lengths = np.mean([np.linalg.norm(member.network.layers[0][0], axis=1) for member in members], 0)
            matters = lengths >= _LEAST_RELEVANCE * lengths.max()
            pools = pools if matters.all() else self._pools(self.points[:, matters])
        return _Iterate(members, iterate.fits + 1, pools, None)

    def watch(self, iterate: _Iterate) -> Float[Array, "_ A"]:
        return np.mean([member.watched for member in iterate.members], 0)

    def finish(self, iterate: _Iterate) -> QFunction:
        members = iterate.members
        layers = jax.tree.map(lambda *parts: np.stack(parts), *(member.network.layers for member in members))
        scale = np.array([[member.network.centre, member.network.spread, member.charge] for member in members])
        plan = self.plan
        committee = Committee(self.squash, layers, self.behaviour, scale, plan.widening, plan.distrust, plan.tried)
        return QFunction(FeatureQ(committee, committee.tried, committee.width), self.backup.labels)

    def _pools(self, points: Float[Array, "m _"]) -> list[Int[Array, " _"]]:
        pool = balanced_pool(points, self.is_blurred, _BALANCE, self.distinct.state)
        return [_pool_without(pool, self.fold == member, self.action) for member in range(MEMBERS)]

    def _refitted(self, iterate: _Iterate, index: int) -> _Member:
        rng = np.random.default_rng([self.seed, index, iterate.fits])
        drawn = rng.choice(iterate.pools[index], self.steps * BATCH_SIZE)
        state = self.distinct.state[drawn]
        last = self.leaps.last[drawn]
        following = self.distinct.next_state[last]
        shape = (len(drawn), self.backup.num_actions)
        rows = _Rows(
            backup=self.backup.take(last),
            earlier=self.leaps.earlier[drawn],
            discount=self.leaps.discount[drawn],
            is_blurred=self.is_blurred[state],
            points=self.points.take(state, 0),
            action=self.action[drawn],
            onward=self.points.take(following, 0),
            rarity=self.rarity.take(following, 0),
            offset=np.zeros(shape) if iterate.first_q is None else iterate.first_q[last],
        )
        done = np.int32(min(iterate.fits * self.steps, int(self.plan.planned)))
        networks = [member.network for member in iterate.members]
        return jax.device_get(_refit(self.plan, iterate.members[index], networks, rows, done))


def _weights(errors: Float[Array, " m"], is_blurred: Bool[Array, " m"]) -> Float[Array, " m"]:
    """Blurred states count for less, as far as their errors are larger than the others'."""
    clear, blurred = (jnp.mean(jnp.square(errors), where=rows) for rows in (~is_blurred, is_blurred))
    weight = jnp.where(clear < blurred, jnp.maximum(clear / blurred, _LEAST_WEIGHT), 1)
    weights = jnp.where(is_blurred, weight, 1)
    return (weights / weights.mean()).astype(jnp.float32)


def _targets(plan: _Plan, networks: list[Network], charge: Scalar, rows: _Rows) -> Float[Array, " m"]:
    def vote(points: Array) -> Float[Array, "m members A"]:
        return jnp.stack([narrowed(network(points), plan.tried, plan.widening) for network in networks], 1)

    votes = map_blocks(vote, _BLOCK, rows.onward)
    doubt = disagreement(votes, plan.tried)
    next_q = jnp.clip(rows.offset + votes.mean(1) - (charge + plan.distrust * doubt) * rows.rarity, *plan.limits)
    backup = rows.backup
    if backup.shares is None:
        backup = dataclasses.replace(backup, shares=soft_shares(next_q, plan.tried, _SOFTNESS * doubt))
    return rows.earlier + rows.discount * backup.targets(next_q, plan.gamma)


@in_float64
@jax.jit
def _refit(plan: _Plan, member: _Member, networks: list[Network], rows: _Rows, done: Scalar) -> _Member:
    """One backup and one regression, after `done` gradient steps."""
    old = member.network
    size = len(rows.action)
    q = map_blocks(lambda points: old(points), _BLOCK, rows.points)
    is_taken = rows.action[:, None] == jnp.arange(q.shape[1])[None]
    own_value, own_gap = (jnp.where(is_taken, part, 0).sum(1) for part in (q, gaps(q, plan.tried)))
    targets = _targets(plan, networks, member.charge, rows) - plan.widening * own_gap
    network = old.rescaled(targets, None)
    table = network.table(rows.points, rows.action, targets)
    weights = _weights((targets - own_value) / network.spread, rows.is_blurred)[:, None]

    def loss(layers: Layers, step: Array) -> Array:
        batch, weight = (window(part, (step - done) * BATCH_SIZE, BATCH_SIZE) for part in (table, weights))
        return squared_error(action_values(layers, batch[:, :-2]), batch, weight)

    steps = (done, done + size // BATCH_SIZE)
    layers, moments, error = descend(loss, network.layers, network.moments, steps, plan.planned, **_DESCENT)
    network = dataclasses.replace(network, layers=layers, moments=moments)
    residual = network.spread * jnp.maximum(jnp.sqrt(error), _LEAST_RESIDUAL)
    return _Member(network, plan.charge * residual, network(plan.probes))
