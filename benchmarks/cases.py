"""Inputs for the kernel's benchmarks, and the float64 oracle that judges every contender."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
import scipy.sparse
import scipy.spatial

import jfqi


@dataclass
class Model:
    """Weights, mean rewards and a sparse P over flat pairs: what a peer works from."""

    rho: np.ndarray
    reward: np.ndarray
    P: scipy.sparse.csr_array
    gamma: float

    @classmethod
    def counted(cls, data, shape, gamma):
        pairs, pair = shape[0] * shape[1], data.state * shape[1] + data.action
        visits = np.bincount(pair, minlength=pairs)
        share = 1 / np.maximum(visits, 1)
        P = scipy.sparse.csr_array((share[pair] * ~data.done, (pair, data.next_state)), (pairs, shape[0]))
        return cls(visits / len(pair), np.bincount(pair, data.reward, pairs) * share, P, gamma)

    @classmethod
    def true(cls, mdp):
        o, pairs = mdp.outcomes, mdp.allowed.size
        P = scipy.sparse.csr_array((o.probability * ~o.done, (o.pair, o.next_state)), (pairs, mdp.num_states))
        return cls(np.full(pairs, 1 / pairs), mdp.mean_reward.ravel(), P, float(mdp.gamma))

    def backup(self, table):
        return self.reward + self.gamma * (self.P @ table.max(-1).astype(np.float64))


def instance(kind, N, S, A, rows=200_000, branching=8, seed=0):
    """A model at gamma 0.99 (0.999 for orbits), a float32 class of the given kind, and a log."""
    gamma = 0.999 if kind == "orbit" else 0.99
    mdp = jfqi.problems.random_sparse(jax.random.key(seed), S, A, branching=branching, gamma=gamma)
    rng, best = np.random.default_rng(seed), jfqi.solve(mdp).q.astype(np.float32)
    if kind == "orbit":
        model, F, table = Model.true(mdp), np.empty((N, S, A), np.float32), np.zeros((S, A))
        for k in range(N):
            F[k], table = table, model.backup(table).reshape(S, A)
    else:
        F = rng.standard_normal((N, S, A), np.float32)
        if kind == "scales":
            F *= np.float32(10) ** rng.uniform(-2, 2, (N, 1, 1)).astype(np.float32)
        if kind == "lattice":
            np.sign(F, out=F)
            F[:, 4:] = 0
        F *= 0.1
        F += best
        F[0] = 0
        if kind == "duplicates":
            F = F[rng.integers(N // 4, size=N)]
    return mdp, F, jfqi.sample(jax.random.key(seed + 1), mdp, rows)


def wrong_shares(model, F, *answers, targets=64):
    """For each answer, the share of some evenly spaced targets on which it misses the definition's argmin."""
    flat, wrong = F.reshape(len(F), -1), np.zeros(len(answers))
    picks = np.unique(np.linspace(0, len(F) - 1, targets).astype(int))
    backups, step = [model.backup(F[j]) for j in picks], max(2**16 // flat.shape[1], 1)
    distances = np.empty((len(picks), len(F)))

    def measure(row, backup):
        for start in range(0, len(F), step):
            row[start : start + step] = np.einsum("np,p->n", np.square(flat[start : start + step] - backup), model.rho)

    with ThreadPoolExecutor() as pool:
        list(pool.map(measure, distances, backups))
    for j, row in zip(picks, distances, strict=True):
        tied = np.flatnonzero(row <= row.min() * (1 + 1e-13))
        for k, answer in enumerate(answers):
            earlier = flat[tied[tied < answer[j]]]
            wrong[k] += answer[j] not in tied or (earlier == flat[answer[j]])[:, model.rho > 0].all(1).any()
    return wrong / len(picks)


def centred_vectors(model, F, dtype):
    """Members and backups as weighted vectors around the class's median, for a general nearest-neighbour search."""
    N, S, A = F.shape
    root, flat = np.sqrt(model.rho), F.reshape(N, -1)
    centre = np.median(flat[:: max(N // 15, 1)], axis=0)
    members = np.subtract(flat, centre, dtype=dtype)
    members *= root.astype(dtype)
    shift = np.subtract(best_values(F), centre.reshape(S, A).max(1), dtype=dtype)
    P = scipy.sparse.csr_array(model.P.multiply(model.gamma * root[:, None]), dtype=dtype)
    backups = shift @ P.T.toarray() if P.nnz * 150 > S * S * A else np.ascontiguousarray((P @ shift.T).T)
    backups += (root * (model.backup(centre.reshape(S, A)) - centre)).astype(dtype)
    return members, backups


def blas_search(members, backups):
    half_norms, index = np.einsum("ij,ij->i", members, members) / 2, np.empty(len(backups), int)
    step = min(max(2**23 // len(members), 256), len(backups))
    buffer = np.empty((step, len(members)), members.dtype)
    for start in range(0, len(backups), step):
        block = backups[start : start + step]
        scores = np.matmul(block, members.T, out=buffer[: len(block)])
        scores -= half_norms
        index[start : start + step] = scores.argmax(1)
    return index


def tree_search(members, backups):
    """A k-d tree in the directions that hold all but a millionth of a sample's variance; None if those are many."""
    sample = members[np.random.default_rng(0).integers(len(members), size=min(128, len(members)))].astype(np.float64)
    variance, mixes = np.linalg.eigh(sample @ sample.T)
    kept = np.cumsum(variance) > 1e-6 * variance.sum()
    if kept.sum() > 60:
        return None
    axes = (sample.T @ mixes[:, kept] / np.sqrt(variance[kept])).astype(members.dtype)
    tree = scipy.spatial.cKDTree(members @ axes, balanced_tree=False)
    return tree.query(backups @ axes, workers=-1)[1]


def rows_search(F, data, gamma):
    """Plain float32 NumPy on the rows of the log, with no counting."""
    F = F.astype(np.float32, copy=False)
    predictions = F.reshape(len(F), -1).take(data.state * F.shape[2] + data.action, 1)
    targets = best_values(F).take(data.next_state, 1)
    targets *= np.float32(gamma) * ~data.done
    targets += data.reward.astype(np.float32)
    return blas_search(predictions, targets)


def best_values(F):
    # NumPy reduces a short last axis slowly.
    return functools.reduce(np.maximum, np.moveaxis(F, -1, 0))


def faiss_search(members, backups):
    import faiss

    return faiss.knn(backups, members, 1)[1][:, 0]
