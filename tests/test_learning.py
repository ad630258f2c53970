import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi import MDP, Dataset
from tests import oracles
from tests.instances import random_mdp

WALK_VALUES = np.arange(1, 6) / 6


def ending_episodes(*episodes):
    """Each episode is a list of (state, reward)."""
    state, reward = np.concatenate(episodes).T
    episode = np.repeat(np.arange(len(episodes)), [len(steps) for steps in episodes])
    return Dataset(state, 0 * state, reward, np.roll(state, -1), np.diff(episode, append=-1) != 0, episode)


def random_episodes(seed, n=48, cuts=True):
    rng = np.random.default_rng(seed)
    state, closes = rng.integers(4, size=n), np.append(rng.random(n - 1) < 0.2, True)
    next_state = np.where(closes, rng.integers(5, size=n), np.roll(state, -1))
    done = closes & (rng.random(n) < (0.6 if cuts else 1))
    columns = (state, rng.integers(2, size=n), rng.normal(size=n), next_state, done, np.cumsum(closes) - closes)
    return Dataset(*columns, allowed=np.ones((5, 2), bool))


def slow_targets(log, gamma, method):
    """(state, known part, weight of the bootstrap, its state, episode), for each visit that counts."""
    for episode in np.unique(log.episode):
        rows = np.flatnonzero(log.episode == episode)
        for t, row in enumerate(rows):
            if method != "first" or log.state[row] not in log.state[rows[:t]]:
                ahead = [row] if method == "td" else rows[t:]
                known = sum(gamma**k * log.reward[r] for k, r in enumerate(ahead))
                weight = 0 if log.done[ahead[-1]] else gamma ** len(ahead)
                yield log.state[row], known, weight, log.next_state[ahead[-1]], episode


def run(method, log, gamma, **options):
    if method == "td":
        return jfqi.td0(log, gamma, **options)
    return jfqi.monte_carlo(log, gamma, every_visit=method == "every", **options)


METHODS = ["td", "first", "every"]


def test_mctd():
    log = ending_episodes([(0, 0), (1, 0)], *[[(1, 1)]] * 3)
    assert jfqi.monte_carlo(log, 0.5).v == pytest.approx([0, 3 / 4])
    assert jfqi.td0(log, 0.5).v == pytest.approx([3 / 8, 3 / 4])


def test_every_visit_is_biased_and_first_visit_is_not():
    # An episode has k steps with probability 2^-k.
    logs, chance = [ending_episodes([(0, 1)] * k) for k in range(1, 41)], 0.5 ** np.arange(1, 41)
    assert chance @ jfqi.monte_carlo(logs, 0.5).v[:, 0] == pytest.approx(4 / 3)
    assert chance @ jfqi.monte_carlo(logs, 0.5, every_visit=True).v[:, 0] == pytest.approx(1.189070, abs=1e-6)


def test_sutton_and_barto_example_6_4():
    log = ending_episodes([(0, 0), (1, 0)], *[[(1, 1)]] * 6, [(1, 0)])
    assert jfqi.td0(log, 1).v == pytest.approx([3 / 4, 3 / 4])
    assert jfqi.monte_carlo(log, 1).v == pytest.approx([0, 3 / 4])


def test_sutton_and_barto_example_6_2():
    walk = jfqi.problems.random_walk()
    logs = [jfqi.rollout(key, walk, [0] * 5, 100, 1000) for key in jax.random.split(jax.random.key(0), 100)]

    def error(method, step):
        history = run(method, logs, 1, step=step, init=0.5, history="episodes").history
        assert history.shape == (100, 100, 5)
        return np.sqrt(((history - WALK_VALUES) ** 2).mean(2)).mean(0)

    td, monte_carlo = error("td", 0.05), np.min([error("every", step) for step in (0.01, 0.02, 0.03, 0.04)], 0)
    assert 0.22 < td[0] < 0.24 and td[-1] < 0.045 and (td[30:] < monte_carlo[30:]).all()
    for method in METHODS:
        np.testing.assert_allclose(run(method, logs, 1).v.mean(0), WALK_VALUES, atol=0.015)


@given(st.integers(0, 999), st.sampled_from(METHODS), st.sampled_from([0, 0.7, 1]), st.sampled_from([0, 0.6, 1]))
def test_incremental_updates_match_a_plain_loop(seed, method, gamma, decay):
    log = random_episodes(seed)
    v, visits, history = np.full(5, 0.3), np.zeros(5), {}
    for state, known, weight, following, episode in slow_targets(log, gamma, method):
        visits[state] += 1
        v[state] += 0.5 / visits[state] ** decay * (known + weight * v[following] - v[state])
        history[episode] = v.copy()
    found = run(method, log, gamma, step=0.5, decay=decay, init=0.3, history="episodes" if seed % 8 == 0 else None)
    np.testing.assert_allclose([found.v, found.visits], [v, visits], atol=1e-12)
    if seed % 8 == 0:
        np.testing.assert_allclose(found.history, list(history.values()), atol=1e-12)


@given(st.integers(0, 999), st.sampled_from(METHODS), st.sampled_from([0, 0.7, 1]), st.booleans())
def test_the_batch_limit_is_where_summed_updates_settle(seed, method, gamma, cuts):
    log = random_episodes(seed, cuts=cuts)
    state, known, weight, following, _ = map(np.array, zip(*slow_targets(log, gamma, method), strict=True))
    v = np.full(5, 0.3)
    for _ in range(3000):
        v += np.bincount(state, known + weight * v[following] - v[state], 5) / np.bincount(state).max()
    np.testing.assert_allclose(run(method, log, gamma, init=0.3).v, v, atol=1e-9)


def test_batch_td0_is_the_solution_of_the_counted_model():
    log = jfqi.sample(jax.random.key(0), random_mdp(0, endings=True), 400)
    counted = jfqi.count(log)
    behaviour = counted.visits / counted.visits.sum(1, keepdims=True)
    np.testing.assert_allclose(jfqi.td0(log, 0.9).v, oracles.policy_values(counted.as_mdp(0.9), behaviour), atol=1e-12)


def test_a_time_limit_is_not_an_ending():
    cut, ended = (Dataset([0], [0], [1.0], [0], [done], [0]) for done in (False, True))
    for log, value in (cut, 10), (ended, 1):
        assert jfqi.td0(log, 0.9).v == pytest.approx([value])
        assert jfqi.monte_carlo(log, 0.9).v == pytest.approx([value])
        assert jfqi.monte_carlo(log, 0.9).value == pytest.approx(value)
        assert jfqi.q_learning(log, 0.9, decay=0, key=jax.random.key(0), updates=300).q[0] == pytest.approx([value])
    with pytest.raises(ValueError, match="unbounded"):
        jfqi.monte_carlo(cut, 1)


def test_hoeffdings_interval():
    log = ending_episodes(*[[(0, 0), (1, 1)]] * 600, *[[(0, 0)]] * 400)
    radius = np.sqrt(np.log(2 / 0.1) / 2000)
    found = jfqi.monte_carlo(log, 0.5, reward_range=(0, 1), delta=0.1)
    assert (found.lower, found.value, found.upper) == pytest.approx((0.3 - 2 * radius, 0.3, 0.3 + 2 * radius))
    assert jfqi.monte_carlo(log, 1, value_range=(0, 1), delta=0.1).upper == pytest.approx(0.6 + radius)
    assert jfqi.monte_carlo(log, 0.5).lower is None


def test_the_interval_allows_for_what_follows_a_cut():
    mdp = random_mdp(0, gamma=0.8)
    log, truth = jfqi.rollout(jax.random.key(0), mdp, [0] * 6, 50_000, 2), oracles.policy_values(mdp, [0] * 6).mean()
    found = jfqi.monte_carlo(log, 0.8, reward_range=(-0.5, 1))
    assert found.lower < truth < found.upper and found.value == pytest.approx(truth, abs=0.03)
    assert found.upper - found.lower == pytest.approx(7.5 * (0.64 + 2 * np.sqrt(np.log(40) / 100_000)))


def test_episodes_may_be_interleaved_or_unnamed():
    log = random_episodes(0, cuts=False)
    time = np.arange(48) - np.searchsorted(log.episode, log.episode)
    unnamed = Dataset(log.state, log.action, log.reward, log.next_state, log.done, allowed=log.allowed)
    for other in log.take(np.argsort(time, kind="stable")), unnamed:
        np.testing.assert_array_equal(jfqi.monte_carlo(other, 0.9, step=0.1).v, jfqi.monte_carlo(log, 0.9, step=0.1).v)


def test_a_list_of_logs_gives_each_its_own_run():
    logs = [random_episodes(0, 48), random_episodes(1, 20)]
    together = jfqi.q_learning(logs, 0.9, history=16)
    for k, log in enumerate(logs):
        np.testing.assert_array_equal(together.q[k], jfqi.q_learning(log, 0.9).q)
    np.testing.assert_array_equal(together.history[1, 1:], [together.q[1]] * 2)


@given(st.integers(0, 999))
def test_q_learning_matches_a_plain_loop(seed):
    log = random_episodes(seed)
    q, visits = np.full((5, 2), -np.inf), np.zeros((5, 2))
    q[log.state, log.action] = 0.3
    q[np.isinf(q).all(1)] = -7
    for s, a, r, following, done in zip(log.state, log.action, log.reward, log.next_state, log.done, strict=True):
        visits[s, a] += 1
        q[s, a] += (r + 0.9 * (0 if done else q[following].max()) - q[s, a]) / visits[s, a] ** 0.6
    found = jfqi.q_learning(log, 0.9, init=0.3, floor=-7)
    np.testing.assert_allclose([found.q, found.visits], [q, visits], atol=1e-12)
    np.testing.assert_array_equal(found.policy, q.argmax(1))


def test_q_learning_approaches_q_star_over_seeds():
    mdp = random_mdp(1, endings=True, barred=True)
    learn = jax.jit(jax.vmap(lambda key: jfqi.q_learning(jfqi.sample(key, mdp, 200_000), 0.9, history=2000).history))
    history = np.asarray(learn(jax.random.split(jax.random.key(0), 4)))
    error = np.abs(history[..., mdp.allowed] - oracles.optimal_q(mdp)[mdp.allowed]).max(2).mean(0)
    assert error[-1] < 0.1 and 2 * error[-1] < error[9] < error[0]
    assert np.isneginf(history[..., ~mdp.allowed]).all()


def test_replay_approaches_the_counted_model_instead():
    mdp = random_mdp(1, endings=True, gamma=0.7)
    log = jfqi.sample(jax.random.key(0), mdp, 150)
    replay = jax.vmap(lambda key: jfqi.q_learning(log, 0.7, decay=0.8, key=key, updates=200_000).q)
    q = np.asarray(replay(jax.random.split(jax.random.key(1), 2)))
    assert np.abs(q - oracles.optimal_q(jfqi.count(log).as_mdp(0.7))).max() < 0.04
    assert np.abs(q - oracles.optimal_q(mdp)).max() > 0.15 and (q[0] != q[1]).any()


def test_q_learning_at_gamma_one_and_with_untried_actions():
    mdp = MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [-1, -1], [False, True], gamma=1)
    assert jfqi.q_learning(jfqi.sample(jax.random.key(0), mdp, 2000), 1).q[0] == pytest.approx([-2, -1], abs=1e-3)
    found = jfqi.q_learning(Dataset([0], [1], [-1.0], [0], [True]), 0.9)
    assert found.q.tolist() == [[-np.inf, -1]] and found.policy.tolist() == [1]


class Transforms(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_vmap_over_logs_and_settings(self):
        logs = [random_episodes(seed) for seed in range(3)]
        steps, gammas = np.float32([0.1, 0.5, 1]), np.float32([0.5, 0.9, 1])

        def everything(log, step, gamma):
            mean = jfqi.monte_carlo(log, 0.5, reward_range=(-9, 9))
            incremental = jfqi.monte_carlo(log, gamma, step=step, history=10).history, jfqi.td0(log, gamma, step=step).v
            return mean.v, mean.value, mean.upper, *incremental

        batch = jax.tree.map(lambda *columns: jnp.stack(columns), *logs)
        found = self.variant(jax.vmap(everything))(batch, steps, gammas)
        for k, inputs in enumerate(zip(logs, steps, gammas, strict=True)):
            for traced, direct in zip(found, everything(*inputs), strict=True):
                np.testing.assert_allclose(traced[k], direct, atol=1e-5)


def test_vmap_around_a_jit():
    log, steps = random_episodes(0), np.float32([0.25, 0.5])
    found = jax.vmap(jax.jit(lambda step: jfqi.td0(log, 0.9, step=step, history=10).history))(steps)
    np.testing.assert_allclose(found, [jfqi.td0(log, 0.9, step=step, history=10).history for step in steps], atol=1e-6)


def test_bad_input_under_a_trace_is_nan():
    log = random_episodes(0)

    @jax.jit
    def results(log, step):
        return (
            jfqi.monte_carlo(log, 0.9, step=step).value,
            jfqi.td0(log, 0.9, step=step).v,
            jfqi.q_learning(log, 0.9, step=step),
        )

    value, v, learned = results(log, 2.0)
    assert np.isnan(value) and np.isnan(v).all() and np.isnan(learned.q).all() and (learned.policy == -1).all()
    value, v, _ = results(log.take(slice(None, None, -1)), 0.5)
    assert np.isnan(value) and np.isfinite(v).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda log: jfqi.td0(log, 0.9, step=0), r"step is 0.0; it must lie in \(0, 1\]"),
        (lambda log: jfqi.q_learning(log, 0.9, decay=2), "decay is 2"),
        (lambda log: jfqi.td0(log, 1.5), "gamma is 1.5"),
        (lambda log: jfqi.td0(log, 0.9, history="episodes"), "give a step too"),
        (lambda log: jfqi.td0(log, 0.9, step=0.1, history=True), "history is True"),
        (lambda log: jfqi.td0(log, 0.9, init=[0, 0]), "init has shape"),
        (lambda log: jfqi.td0([], 0.9), "a list of them"),
        (lambda log: jfqi.td0(Dataset([[0.0]], [0], [0.0], [[1.0]]), 0.9), "feature vectors"),
        (lambda log: jfqi.monte_carlo(log.take(slice(None, None, -1)), 0.9), "not made of episodes"),
        (lambda log: jfqi.monte_carlo(log, 0.9, reward_range=(0, 1)), "outside reward_range"),
        (lambda log: jfqi.monte_carlo(log, 1, reward_range=(-9, 9)), "declare value_range"),
        (lambda log: jfqi.q_learning(log, 0.9, updates=10), "pass a key"),
        (lambda log: jfqi.q_learning(log, 0.9, key=jax.random.key(0), updates=2**30), "over the limit"),
        (lambda log: jfqi.q_learning(log, 0.9, key=jax.random.key(0), history="episodes"), "form no episodes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_episodes(0))
