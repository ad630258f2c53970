"""The caller's jit, vmap and scan, with JAX's default flags."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfqi
from tests import oracles
from tests.instances import random_mdp
from tests.routes import route

MDP = random_mdp(0, endings=True)
F = np.random.default_rng(0).normal(size=(40, 6, 3)).astype(np.float32)
KEYS = jax.random.split(jax.random.key(0), 3)
LOGS = [jfqi.sample(key, MDP, 50) for key in KEYS]


@pytest.fixture(params=["direct", "both"])
def each_route(request):
    with route(request.param):
        yield


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def expected_map(F, data, gamma=0.9):
    return oracles.losses(F, F, data, gamma).argmin(1)


def test_vmap_of_jit_over_logs_classes_and_gamma(each_route):
    classes, gammas = np.stack([F, 2 * F, F[::-1]]), np.float32([0, 0.5, 1])
    update = jax.jit(lambda F, data, gamma: jfqi.empirical_update(F, F, data, gamma))
    index = jax.vmap(update)(classes, stack(LOGS), gammas).index
    np.testing.assert_array_equal(index, list(map(expected_map, classes, LOGS, gammas, strict=True)))


def test_vmap_over_models(each_route):
    models = [random_mdp(seed, endings=True) for seed in range(3)]
    closure = jax.vmap(jax.jit(lambda mdp: jfqi.check_closure(F, mdp)))(stack(models))
    np.testing.assert_array_equal(closure.nearest, [oracles.distances(F, F, m).argmin(1) for m in models])
    assert not closure.closed.any()


def test_a_whole_experiment_under_vmap():
    def experiment(key, gamma):
        mdp = jfqi.problems.random_sparse(key, 6, 3, gamma=gamma)
        fit = jfqi.fqi(F, jfqi.sample(key, mdp, 80), gamma, 5)
        loss = jfqi.solve(mdp).value - jfqi.evaluate(mdp, fit.policy).value
        return fit.path, loss, jfqi.population_loss(F, fit.q, mdp), fit.predict(np.arange(2))

    gammas = np.float32([0.25, 0.5, 0.75])
    batched = jax.vmap(jax.jit(experiment))(KEYS, gammas)
    for got, want in zip(batched, stack(list(map(experiment, KEYS, gammas, strict=True))), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_models_built_and_solved_under_vmap():
    rng = np.random.default_rng(0)
    P, R = np.float32(rng.dirichlet(np.ones(4), (3, 4, 2))), np.float32(rng.random((3, 4, 2)))

    def value(P, R, gamma):
        return jfqi.solve(jfqi.MDP.from_arrays(P, R, gamma=gamma, terminal=np.arange(4) == 3)).v

    gammas = np.float32([0.5, 0.9, 1])
    np.testing.assert_allclose(
        jax.jit(jax.vmap(value))(P, R, gammas), list(map(value, P, R, gammas, strict=True)), rtol=1e-6
    )


def test_scan_follows_the_path_of_fqi():
    def step(f, _):
        index = jfqi.empirical_update(F, f, LOGS[0], 0.9).index
        return jnp.asarray(F)[index], index

    _, path = jax.lax.scan(step, jnp.zeros((6, 3)), length=6)
    np.testing.assert_array_equal(path, jfqi.fqi(F, LOGS[0], 0.9, 6).path)
    fits = jax.vmap(lambda data: jfqi.fqi(F, data, 0.9, 6))(stack(LOGS))
    np.testing.assert_array_equal(fits.path[0], path)


def test_bad_traced_input_gives_no_plausible_answer(each_route):
    data = LOGS[0]

    @jax.jit
    def run(F, target, state, reward, gamma):
        log = jfqi.Dataset(state, data.action, reward, data.next_state, data.done)
        return jfqi.empirical_update(F, target, log, gamma), jfqi.fqi(F, log, gamma, 3)

    def spoil(array, value):
        array = np.array(array)
        array.flat[-1] = value
        return array

    good = {"F": F, "target": F, "state": data.state, "reward": data.reward, "gamma": 0.9}
    assert (run(**good)[0].index >= 0).all()
    faults = [("F", np.nan), ("F", -np.inf), ("state", 6), ("state", -1), ("reward", np.inf), ("gamma", 1.5)]
    for name, value in faults:
        update, fit = run(**good | {name: spoil(good[name], value)})
        assert (update.index == -1).all() and np.isnan(update.loss).all(), name
        assert (fit.path == -1).all() and (fit.policy == -1).all() and fit.status == "invalid", name
    update, _ = run(**good | {"target": spoil(F, np.nan)})
    np.testing.assert_array_equal(update.index, [*expected_map(F, data)[:-1], -1])


def test_a_bad_traced_model_gives_no_plausible_answer():
    @jax.jit
    def run(P):
        mdp = jfqi.MDP.from_arrays(P, np.ones((2, 1)), gamma=0.5)
        return jfqi.solve(mdp), jfqi.check_closure(np.full((1, 2, 1), 2.0), mdp)

    solution, closure = run(np.full((2, 1, 2), 0.5))
    assert solution.value == 2 and closure.closed
    solution, closure = run(np.full((2, 1, 2), 0.7))
    assert np.isnan(solution.v).all() and (solution.policy == -1).all()
    assert not closure.closed and np.isnan(closure.error) and closure.worst == -1
