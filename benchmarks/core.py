"""The core operations through each interface, from tiny to large, beside plain NumPy and SciPy."""

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jfqi
from benchmarks.cases import Model, blas_search, centred_vectors, instance
from benchmarks.harness import QUICK, measure, table

# Members, states, actions, successors of a pair, rows.
SIZES = {
    "tiny, dense": (16, 4, 2, 4, 100),
    "middling, dense": (1000, 30, 5, 30, 20_000),
    "large, sparse": (3000, 2000, 4, 5, 1_000_000),
}


def numpy_distances(model, F, target):
    errors = F.reshape(len(F), -1) - model.backup(target)
    return np.square(errors, out=errors) @ model.rho


def numpy_fqi(model, F, iterations):
    """Looks each update up once, as a careful user would."""
    known, path = {}, [-1]
    for _ in range(iterations):
        if path[-1] not in known:
            known[path[-1]] = numpy_distances(model, F, F[path[-1]] * (path[-1] >= 0)).argmin()
        path.append(known[path[-1]])
    return np.array(path[1:])


def scipy_evaluate(model, policy):
    rows = np.arange(len(policy)) * (len(model.rho) // len(policy)) + policy
    system = scipy.sparse.eye_array(len(policy)) - model.gamma * model.P[rows]
    if len(policy) < 500:
        return np.linalg.solve(system.toarray(), model.reward[rows])
    return scipy.sparse.linalg.bicgstab(system, model.reward[rows], rtol=1e-13)[0]


def numpy_sample(mdp, rows):
    o = mdp.outcomes
    drawn = np.random.default_rng(0).choice(len(o.pair), rows, p=o.probability / mdp.allowed.size)
    return o.reward[drawn], np.divmod(o.pair[drawn], mdp.num_actions), o.next_state[drawn], o.done[drawn]


def operations(mdp, F, rows):
    """For each name: ours as a function of (class, log), the peer as one of the log, and how to compare."""
    gamma, key, policy, true = mdp.gamma, jax.random.key(0), np.zeros(mdp.num_states, int), Model.true(mdp)

    def counted(data):
        return Model.counted(data, mdp.shape, gamma)

    def same(ours, theirs):
        return np.allclose(ours, theirs, rtol=1e-6)

    return {
        "empirical_loss": (
            lambda F, data: jfqi.empirical_loss(F, F[1], data, gamma),
            lambda data: numpy_distances(counted(data), F, F[1]),
            lambda ours, theirs: np.ptp(ours - theirs) < 1e-6 * theirs.max(),
        ),
        "population_update": (
            lambda F, _: jfqi.population_update(F, F[1], mdp).index,
            lambda _: numpy_distances(true, F, F[1]).argmin(),
            same,
        ),
        "the whole map": (
            lambda F, data: jfqi.empirical_update(F, F, data, gamma).index,
            lambda data: blas_search(*centred_vectors(counted(data), F, np.float32)),
            lambda ours, theirs: np.mean(ours == theirs) > 0.99,
        ),
        "check_closure": (
            lambda F, _: jfqi.check_closure(F, mdp).nearest,
            lambda _: blas_search(*centred_vectors(true, F, np.float32)),
            lambda ours, theirs: np.mean(ours == theirs) > 0.99,
        ),
        "fqi, 50 iterations": (
            lambda F, data: jfqi.fqi(F[1:], data, gamma, 50).path,
            lambda data: numpy_fqi(counted(data), F[1:], 50),
            same,
        ),
        "evaluate": (
            # The policy depends on an argument, or jit would find the values while tracing.
            lambda _, data: jfqi.evaluate(mdp, policy * data.action[0]).v,
            lambda _: scipy_evaluate(true, policy),
            same,
        ),
        "sample": (
            lambda *_: jfqi.sample(key, mdp, rows).reward,
            lambda _: numpy_sample(mdp, rows)[0],
            lambda ours, theirs: abs(ours.mean() - theirs.mean()) < 3 / np.sqrt(rows),
        ),
    }


def main():
    row = table("Core operations", "size", "operation", "eager ms", "jitted ms", "first call s", "peer ms", "ratio")
    for size, (N, S, A, branching, rows) in list(SIZES.items())[: 2 if QUICK else None]:
        mdp, F, data = instance("random", N, S, A, rows, branching)
        resident = jax.device_put(F) if N > 100 else F
        for name, (ours, peer, agree) in operations(mdp, F, rows).items():
            eager = measure(lambda f=ours, F=resident, data=data: f(F, data), repeats=9, budget=2)
            jitted = measure(lambda f=jax.jit(ours), F=resident, data=data: f(F, data), repeats=9, budget=2)  # noqa: B008
            theirs = measure(lambda f=peer, data=data: f(data), repeats=9, budget=2)
            assert agree(eager.result, theirs.result), (size, name)
            ratio = theirs.best / eager.best
            row(size, name, 1e3 * eager.best, 1e3 * jitted.best, eager.first, 1e3 * theirs.best, ratio)


if __name__ == "__main__":
    main()
