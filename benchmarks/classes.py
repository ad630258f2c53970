"""FQI on a grid beside SciPy, the width of a grid's error bracket, and basins beside the map that they describe."""

import jax
import numpy as np
from scipy import sparse

import jfqi
from benchmarks.harness import QUICK, measure, table
from tests.instances import icu_sepsis

GAMMA, LEVELS, ITERATIONS = 0.99, 256, 200


def scipy_model(data, shape):
    pair, onward = data.state * shape[1] + data.action, ~data.done
    pairs = shape[0] * shape[1]
    visits = np.maximum(np.bincount(pair, minlength=pairs), 1)
    P = sparse.csr_array((np.ones(onward.sum()), (pair[onward], data.next_state[onward])), shape=(pairs, shape[0]))
    P.data *= np.repeat(GAMMA / visits, np.diff(P.indptr))
    return P, np.bincount(pair, data.reward, pairs) / visits


def scipy_fqi(data, shape, stop_at_repeat):
    """One CSR product and one rounding for each iteration."""
    (P, R), q = scipy_model(data, shape), np.zeros(shape)
    for _ in range(ITERATIONS):
        rung = np.ceil((R + P @ q.max(1)) * (LEVELS - 1) - 0.5).clip(0, LEVELS - 1)
        q, previous = rung.reshape(shape) / (LEVELS - 1), q
        if stop_at_repeat and (q == previous).all():
            break
    return q


def grid_fqi(mdp, grid):
    data = jfqi.sample(jax.random.key(0), mdp, 100_000 if QUICK else 1_000_000)
    ours = measure(lambda: jfqi.fqi(grid, data, GAMMA, ITERATIONS), 9)
    fit, (P, R) = ours.result, scipy_model(data, mdp.shape)
    assert np.abs(R + P @ fit.q.max(1) - fit.q.ravel()).max() <= 0.5 / (LEVELS - 1) + 1e-14
    title = f"FQI on ICU-Sepsis, {LEVELS} levels, {len(data):,} rows, {ITERATIONS} iterations, counting included"
    row = table(title, "Method", "First call (s)", "Best (s)", "jfqi / this", "Pairs that differ")
    row(f"jfqi, which repeats at step {fit.steps}", ours.first, ours.best, 1.0, 0)
    for name, stop in (("SciPy CSR", False), ("SciPy CSR, stopping at a repeat", True)):
        peer = measure(lambda stop=stop: scipy_fqi(data, mdp.shape, stop), 9)
        # A mean that is a midpoint in exact arithmetic falls to either side, by the order of its sum.
        levels_apart = np.rint(np.abs(peer.result - fit.q) * (LEVELS - 1))
        assert levels_apart.max() <= 1
        row(name, peer.first, peer.best, ours.best / peer.best, int(levels_apart.sum()))


def brackets(mdp, grid):
    layered = jfqi.problems.random_layered(jax.random.key(0), 5, 20, 4)
    cases = {
        "ICU-Sepsis, 256 levels, one state to a group": (mdp, grid),
        "ICU-Sepsis, 256 levels, four states to a group": (mdp, jfqi.GridClass(grid.levels, grid.groups // 4, 25)),
        "5 layers of 20 states, 64 levels, a layer to a group": (
            layered,
            jfqi.GridClass(np.linspace(0, 5, 64), np.arange(100) // 20, 4),
        ),
    }
    row = table("The inherent Bellman error of a grid", "Case", "Lower", "Upper", "Upper / lower", "Best (s)")
    for name, (model, F) in cases.items():
        timing = measure(lambda model=model, F=F: jfqi.check_closure(F, model), 1)
        report = timing.result
        assert 0 < report.lower <= report.upper
        row(name, report.lower, report.upper, report.upper / report.lower, timing.best)


def basins():
    size, keys = 2_000 if QUICK else 100_000, jax.random.split(jax.random.key(0), 3)
    mdp = jfqi.problems.random_sparse(keys[0], 64, 4)
    F = jfqi.perturbed_class(keys[1], jfqi.solve(mdp).q.astype(np.float32), size, 1.0)[1:]
    F, counts = np.concatenate([np.zeros_like(F[:1]), F]), jfqi.count(jfqi.sample(keys[2], mdp, 100_000))
    update = measure(lambda: jfqi.empirical_update(F, F, counts, mdp.gamma))
    row = table(f"Basins of {size:,} members, S = 64, A = 4", "Work", "First call (s)", "Best (s)", "Share of the map")
    row("The map", update.first, update.best, 1.0)
    maps = {"Its basins": update.result.index, "Those of one long path": np.maximum(np.arange(size) - 1, 0)}
    for name, successor in maps.items():
        timing = measure(lambda successor=successor: jfqi.basins(F, successor, mdp=mdp))
        found = timing.result
        assert found.size.sum() == size and (found.basin[successor] == found.basin).all()
        assert (found.steps[successor] == np.maximum(found.steps - 1, 0)).all()
        assert np.isclose(found.member_value[0], jfqi.evaluate(mdp, F[found.members[0]].argmax(1)).value)
        row(f"{name}; cycles valued: {len(found.size)}", timing.first, timing.best, timing.best / update.best)


if __name__ == "__main__":
    sepsis = icu_sepsis(GAMMA)[0], jfqi.GridClass(np.linspace(0, 1, LEVELS), np.arange(716), 25)
    grid_fqi(*sepsis)
    brackets(*sepsis)
    basins()
