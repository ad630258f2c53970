"""`solve` beside each of QuantEcon's methods, at equal accuracy; and planning at gamma 1 beside SciPy."""

import jax
import numpy as np
from quantecon.markov import DiscreteDP

import jfqi
from benchmarks.cases import Model
from benchmarks.harness import QUICK, measure, once, table
from tests.corridors import corridor, lazy_walk
from tests.instances import icu_sepsis

ACCURACY = 1e-9


def quantecon_model(mdp, dense=False):
    """Mass that ends goes to one more state, which absorbs and pays nothing."""
    import scipy.sparse

    model, (S, A) = Model.true(mdp), mdp.shape
    ending = np.maximum(1 - model.P.sum(1), 0)
    if dense:
        return DiscreteDP(mdp.mean_reward, model.P.toarray().reshape(S, A, S), model.gamma)
    P = scipy.sparse.block_array([[model.P, (ending * (ending > 1e-12))[:, None]], [None, np.ones((1, 1))]]).tocsr()
    P.eliminate_zeros()
    state, action = np.divmod(np.arange(S * A + 1), A)
    return DiscreteDP(np.append(model.reward, 0), P, model.gamma, state, action)


def best_method(problems, truth, methods):
    """The quickest method whose values are as accurate as asked."""
    timings = {}
    for name, options in methods.items():
        timing = measure(lambda o=options: [p.solve(epsilon=ACCURACY, **o).v for p in problems], budget=2)
        if np.abs(np.array(timing.result)[:, : truth.shape[-1]] - truth).max() <= ACCURACY:
            timings[name] = timing.best
    name = min(timings, key=timings.get)
    return name, timings[name]


def undiscounted():
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import spsolve

    states = 5_000 if QUICK else 100_000
    row = table(f"{states:,} states at gamma 1", "model", "first solve s", "evaluate ms", "spsolve ms", "ratio")
    models = {
        "random walk": jfqi.problems.random_walk(states),
        "lazy walk": lazy_walk(states),
        "corridor, reward at the end": corridor(states),
        "corridor, reward at the end, slips": corridor(states, slip=0.1),
        "corridor, cost for each step": corridor(states, cost=1),
        "corridor, cost for each step, slips": corridor(states, cost=1, slip=0.3),
        "corridor, two exits, slips": corridor(states, left_prize=0.5, slip=0.1),
    }
    for name, mdp in models.items():
        seconds, best = once(lambda mdp=mdp: jfqi.solve(mdp))
        ours = measure(lambda mdp=mdp, policy=best.policy: jfqi.evaluate(mdp, policy).v, repeats=7)
        model = Model.true(mdp)
        pairs = np.arange(states) * mdp.num_actions + best.policy
        system = (eye_array(states) - model.P[pairs]).tocsc()
        theirs = measure(lambda system=system, reward=model.reward[pairs]: spsolve(system, reward), repeats=7)
        # On the lazy walk, it is spsolve that keeps only five digits.
        assert np.allclose(ours.result, theirs.result, rtol=1e-4) and np.allclose(ours.result, best.v, rtol=1e-12), name
        row(name, seconds, 1e3 * ours.best, 1e3 * theirs.best, theirs.best / ours.best)


def main():
    columns = ("jfqi ms", "with packing ms", "first call s", "QuantEcon ms", "its best method", "ratio")
    row = table("solve at gamma 0.99, to 1e-9", "model", *columns)
    modified = {f"modified, k = {k}": {"method": "mpi", "k": k, "max_iter": 10**5} for k in (5, 20, 100)}
    exact = {"policy iteration": {"method": "pi", "max_iter": 30}}
    states, side = (5_000, 40) if QUICK else (100_000, 100)
    models = {
        "ICU-Sepsis": (icu_sepsis(0.99)[0], modified | exact),
        f"random sparse, {states:,} × 4": (
            jfqi.problems.random_sparse(jax.random.key(0), states, 4, gamma=0.99),
            modified,
        ),
        f"gridworld, {side} × {side}": (jfqi.problems.gridworld(side, side, gamma=0.99), modified),
    }
    for name, (mdp, methods) in models.items():
        ours = measure(lambda mdp=mdp: jfqi.solve(mdp).v, repeats=7)
        packing = measure(lambda mdp=mdp: jfqi.solve(jax.tree.map(lambda leaf: leaf, mdp)).v)
        method, seconds = best_method([quantecon_model(mdp)], ours.result, methods)
        row(name, 1e3 * ours.best, 1e3 * packing.best, ours.first, 1e3 * seconds, method, seconds / ours.best)

    keys = jax.random.split(jax.random.key(0), 20 if QUICK else 1000)
    small = [jfqi.problems.random_sparse(key, 16, 4, gamma=0.99) for key in keys]
    with jax.enable_x64(True):
        batch, solve = jax.tree.map(lambda *leaves: np.stack(leaves), *small), jax.jit(jax.vmap(jfqi.solve))
        ours = measure(lambda: np.asarray(solve(batch).v), repeats=7)
    method, seconds = best_method([quantecon_model(mdp, dense=True) for mdp in small], ours.result, modified | exact)
    row(
        f"{len(keys):,} of 16 × 4",
        1e3 * ours.best,
        1e3 * ours.best,
        ours.first,
        1e3 * seconds,
        method,
        seconds / ours.best,
    )
    undiscounted()


if __name__ == "__main__":
    main()
