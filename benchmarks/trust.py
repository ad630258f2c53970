"""Certificates and selection: coverage, width against n, regret on Taxi, and the speed of BVFT.

`--figures` also redraws the picture in docs/images. Name parts to run only those: coverage width sepsis taxi bvft size.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import jfqi
from benchmarks.harness import QUICK, measure, once, peak_gigabytes, table
from tests import oracles
from tests.instances import icu_sepsis

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def coverage(logs, delta, episodes=1500, horizon=6):
    """How many trajectory logs get any bound wrong, and the mean width. Half of them declare the shape."""
    rng = np.random.default_rng(0)
    P, pay = rng.dirichlet([0.7] * 4, (3, 2)), rng.random((3, 2))
    state, action, target, reward = np.indices((3, 2, 4, 2)).reshape(4, -1)
    chance = P[state, action, target] * np.where(reward, pay[state, action], 1 - pay[state, action])
    mdp = jfqi.MDP.from_outcomes(state, action, target % 3, chance, reward, target == 3, gamma=0.5)
    behaviour = np.tile([0.7, 0.3], (3, 1))
    logged, optimum = oracles.policy_values(mdp, behaviour).mean(), oracles.optimal_q(mdp).max(1).mean()
    failures, width, at_once = 0, 0.0, 100
    for seed in range(logs // at_once):
        played = jfqi.rollout(jax.random.key(seed), mdp, behaviour, at_once * episodes, horizon)
        edges = np.searchsorted(played.episode, np.arange(at_once + 1) * episodes)
        for k in range(at_once):
            log, shape = played.take(slice(*edges[k : k + 2])), mdp.shape if k % 2 else None
            found = jfqi.certify(log, 0.5, reward_range=(0, 1), delta=delta, shape=shape)
            v = oracles.policy_values(mdp, found.policy)
            failures += not (
                found.lower <= v.mean() <= found.upper
                and (found.v_lower <= v).all()
                and (v <= found.v_upper).all()
                and optimum <= found.optimal_upper
                and found.behaviour_lower <= logged <= found.behaviour_upper
            )
            width += (found.upper - found.lower) / logs
    return failures, width


def report_coverage():
    row, logs = table("Coverage on trajectory logs", "delta", "logs", "failures", "mean width"), 100 if QUICK else 2000
    for delta in (0.05, 0.5):
        failures, width = coverage(logs, delta)
        assert failures <= delta * logs
        row(delta, logs, failures, width)


def report_width():
    import gymnasium

    mdp = jfqi.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"), gamma=0.99)
    best = jfqi.solve(mdp)
    behaviour = 0.8 * np.eye(4)[best.policy] + 0.05
    columns = ("episodes", "rows", "true J", "interval", "width", "shape declared", "no value_range", "beats behaviour")
    row = table(f"FrozenLake: J* = {best.value:.3f}, behaviour {jfqi.evaluate(mdp, behaviour).value:.3f}", *columns)
    points = []
    for episodes in (1000, 10_000) if QUICK else (1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000):
        log = jfqi.rollout(jax.random.key(0), mdp, behaviour, episodes, 100)
        options = ({"value_range": (0, 1)}, {"value_range": (0, 1), "shape": mdp.shape}, {})
        found = [jfqi.certify(log, 0.99, reward_range=(0, 1), start=mdp.start, **more) for more in options]
        truths = [jfqi.evaluate(mdp, one.policy).value for one in found]
        assert all(one.lower <= truth <= one.upper for one, truth in zip(found, truths, strict=True))
        interval, widths = f"[{found[0].lower:.3f}, {found[0].upper:.3f}]", [one.upper - one.lower for one in found]
        row(f"{episodes:,}", f"{len(log):,}", float(truths[0]), interval, *widths, found[0].beats_behaviour)
        points.append((len(log), found[0].lower, found[0].upper, truths[0], found[0].behaviour_upper))
    if "--figures" in sys.argv:
        draw_width(*np.transpose(points))


def draw_width(rows, lower, upper, truth, behaviour):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(rows, lower, upper, alpha=0.25, label="certified interval")
    axes.plot(rows, truth, "o-", label="true value of the policy")
    axes.plot(rows, behaviour, "--", color="C1", label="upper bound on the behaviour")
    axes.set(
        xscale="log", xlabel="rows in the log", ylabel="value", ylim=(0, 1), title="FrozenLake, γ = 0.99, δ = 0.05"
    )
    axes.legend(loc="upper right")
    figure.savefig(IMAGES / "certificate-width.png", dpi=100)


def report_sepsis():
    mdp, clinicians = icu_sepsis(1.0)
    row = table("ICU-Sepsis at gamma 1", "episodes", "rows", "true J", "interval", "behaviour")
    for episodes in (10_000,) if QUICK else (10_000, 100_000, 1_000_000):
        log = jfqi.rollout(jax.random.key(0), mdp, clinicians, episodes, 500)
        found = jfqi.certify(log, 1, reward_range=(0, 1), value_range=(0, 1), start=mdp.start, shape=mdp.shape)
        truth = float(jfqi.evaluate(mdp, found.policy).value)
        assert found.lower <= truth <= found.upper and found.behaviour_lower <= 0.781845 <= found.behaviour_upper
        ends = ((found.lower, found.upper), (found.behaviour_lower, found.behaviour_upper))
        row(f"{episodes:,}", f"{len(log):,}", truth, *(f"[{low:.3f}, {high:.3f}]" for low, high in ends))


def train_on_taxi(key, mdp):
    """60 candidates: Q-learning and tabular FQI, on logs of several sizes, stopped early and late."""
    trained = []
    for rows, part in zip((10_000, 30_000, 100_000), jax.random.split(key, 3), strict=True):
        log_key, replay_key = jax.random.split(part)
        log = jfqi.sample(log_key, mdp, rows)
        for step in (0.05, 0.1, 0.3, 0.9):
            history = jfqi.q_learning(
                log, mdp.gamma, step=step, decay=0, key=replay_key, updates=2_000_000, history=125_000
            ).history
            trained += list(history[[0, 2, 6, 15]])
        iterates = jfqi.fqi(jfqi.regressors.Table(), log, mdp.gamma, 40, keep=True).iterates
        trained += [iterates[min(k, len(iterates)) - 1] for k in (5, 10, 20, 40)]
    return trained


def report_taxi():
    import gymnasium

    name = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
    rules, seeds, states = ("bvft", "minimax", "residual"), 1 if QUICK else 10, np.arange(500)
    row = table(
        f"{name}: true regret, mean ± standard error over {seeds} runs",
        "weather",
        "held-out rows",
        *rules,
        "random pick",
        "best candidate",
    )
    for rainy in (False, True):
        mdp = jfqi.MDP.from_gymnasium(gymnasium.make(name, is_rainy=rainy), gamma=0.95)
        optimum, regrets = jfqi.solve(mdp).value, {5000: [], 50_000: []}
        for seed in range(seeds):
            train_key, test_key = jax.random.split(jax.random.key(seed))
            trained = train_on_taxi(train_key, mdp)
            policies = [(f(states) if callable(f) else f).argmax(1) for f in trained]
            regret = np.array([optimum - jfqi.evaluate(mdp, policy).value for policy in policies])
            for rows, found in regrets.items():
                log = jfqi.sample(test_key, mdp, rows)
                picks = [regret[jfqi.select(trained, log, 0.95, rule=rule).index] for rule in rules]
                found.append([*picks, regret.mean(), regret.min()])
        for rows, found in regrets.items():
            spread = np.std(found, 0) / np.sqrt(max(seeds - 1, 1))
            cells = (f"{abs(mean):.2f} ± {error:.2f}" for mean, error in zip(np.mean(found, 0), spread, strict=True))
            row(f"{'rainy' if rainy else 'dry'}, J* = {optimum:.2f}", f"{rows:,}", *cells)


def numpy_bvft(functions, log, gamma, resolutions):
    """Vectorised over rows, with no sort: each pair's cells are counted once, for both of its members."""
    q = np.array([f(log.state)[np.arange(len(log)), log.action] for f in functions])
    y = np.array([log.reward + gamma * ~log.done * f(log.next_state).max(1) for f in functions])
    errors, squares = np.zeros((len(resolutions), len(q), len(q))), (q * q).sum(1)
    for k, resolution in enumerate(resolutions):
        bins = np.floor(q / resolution).astype(np.intp)
        bins -= bins.min(1, keepdims=True)
        for i in range(len(q)):
            own = bins[i] * (bins.max() + 1)
            for j in range(i + 1):
                cell = own + bins[j]
                number = np.maximum(np.bincount(cell), 1)
                for one, other in {(i, j), (j, i)}:
                    targets = np.bincount(cell, y[one])
                    errors[k, one, other] = squares[one] + (targets / number) @ (
                        targets - 2 * np.bincount(cell, q[one])
                    )
    return np.sqrt(errors.max(2).min(0) / len(log))


def report_bvft():
    number, rows = (10, 5000) if QUICK else (100, 50_000)
    rng = np.random.default_rng(0)
    state = rng.normal(size=(rows, 4))
    log = jfqi.Dataset(state, rng.integers(3, size=rows), rng.random(rows), state + rng.normal(0, 0.3, state.shape))
    weights = rng.normal(0, 0.5, (4, 3)) + rng.normal(0, 0.15, (number, 4, 3))
    functions, resolutions = [lambda x, w=w: 5 + np.tanh(x @ w) for w in weights], 2 / 2.0 ** np.arange(3, 8)
    ours = measure(lambda: jfqi.select(functions, log, 0.9, resolutions=resolutions).scores)
    peer, expected = once(lambda: numpy_bvft(functions, log, 0.9, resolutions))
    np.testing.assert_allclose(ours.result, expected, rtol=1e-8)
    title = f"BVFT: {number} candidates, {rows:,} distinct rows, 5 resolutions (target: 3x)"
    row = table(title, "first call, s", "later, s", "NumPy, s", "speed-up, first call", "speed-up, later")
    row(ours.first, ours.best, peer, peer / ours.first, peer / ours.best)


def report_size():
    states, rows = (1000, 100_000) if QUICK else (100_000, 10_000_000)
    mdp = jfqi.problems.random_sparse(jax.random.key(0), states, 4, gamma=0.99)
    log = jfqi.sample(jax.random.key(1), mdp, rows)
    seconds, found = once(lambda: jfqi.certify(log, 0.99, reward_range=(0, 1), start=mdp.start))
    assert found.lower <= jfqi.evaluate(mdp, found.policy).value <= found.upper
    table("certify on a large log", "states", "rows", "seconds", "peak GB so far")(
        states, rows, seconds, peak_gigabytes()
    )


PARTS = {
    "size": report_size,
    "bvft": report_bvft,
    "coverage": report_coverage,
    "width": report_width,
    "sepsis": report_sepsis,
    "taxi": report_taxi,
}

if __name__ == "__main__":
    for part in [part for part in PARTS if part in sys.argv] or PARTS:
        PARTS[part]()
