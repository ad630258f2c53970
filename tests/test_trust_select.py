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
from tests.instances import balanced_log, random_mdp, trap

FORK = Dataset([0, 0, 1, 2], [0] * 4, [0, 0, 1, -1], [1, 2, 0, 0], done=[0, 0, 1, 1])
FORK_TABLES = np.array([[0, 1, -1], [0, 0.5, -0.5]])[..., None]


def feature_log(seed, n=200):
    rng = np.random.default_rng(seed)
    state, next_state = rng.normal(size=(2, n, 2))
    return Dataset(state, rng.integers(3, size=n), rng.random(n), next_state, rng.random(n) < 0.2)


def waves(seed, number=6):
    return [lambda x, w=w: np.sin(x @ w) * w[0, 0] for w in np.random.default_rng(seed).normal(size=(number, 2, 3))]


def on_rows(functions, log, gamma):
    q = np.array([f(log.state)[np.arange(len(log)), log.action] for f in functions])
    return q, np.array([log.reward + gamma * ~log.done * f(log.next_state).max(1) for f in functions])


def slow_bvft(q, y, resolutions):
    def error(i, j, e):
        cells = {}
        for row, cell in enumerate(zip(np.floor(q[i] / e), np.floor(q[j] / e), strict=True)):
            cells.setdefault(cell, []).append(row)
        return np.sqrt(sum(((q[i, rows] - y[i, rows].mean()) ** 2).sum() for rows in cells.values()) / q.shape[1])

    return np.array([[max(error(i, j, e) for j in range(len(q))) for e in resolutions] for i in range(len(q))])


def test_bvft_is_not_misled_by_the_noise_of_the_targets():
    plain, bvft = jfqi.select(FORK_TABLES, FORK, 1, rule="residual"), jfqi.select(FORK_TABLES, FORK, 1, resolutions=0.1)
    assert plain.scores == pytest.approx([0.707107, 0.5], abs=1e-6) and plain.index == 1
    assert bvft.scores == pytest.approx([0, 0.353553], abs=1e-6) and bvft.ranking.tolist() == [0, 1]
    assert bvft.rule == "bvft" and bvft.refuted is None


@given(st.integers(0, 999), st.sampled_from([(0.001,), (0.03, 0.1), (2.0, 0.5, 0.1, 0.001)]))
def test_bvft_matches_its_definition(seed, resolutions):
    log, functions = feature_log(seed), waves(seed)
    expected = slow_bvft(*on_rows(functions, log, 0.9), resolutions)
    found = jfqi.select(functions, log, 0.9, resolutions=resolutions)
    np.testing.assert_allclose(found.scores, expected.min(1), rtol=1e-10)
    chosen = [resolutions.index(e) for e in found.resolution]
    np.testing.assert_allclose(expected[np.arange(6), chosen], found.scores, rtol=1e-10)


def test_repeated_rows_with_random_rewards_far_from_zero():
    mdp = random_mdp(0, S=4, A=2, branching=8, endings=True)
    log = jfqi.sample(jax.random.key(0), mdp, 600)
    tables = 1e6 + np.random.default_rng(0).normal(size=(5, 4, 2))
    q, y = on_rows([table.__getitem__ for table in tables], log, 1.0)
    np.testing.assert_allclose(jfqi.select(tables, log, 1, resolutions=0.7).scores, slow_bvft(q, y, [0.7])[:, 0])
    np.testing.assert_allclose(jfqi.select(tables, log, 1, rule="residual").scores ** 2, ((q - y) ** 2).mean(1))


def test_default_resolutions_follow_the_scale_and_ignore_a_candidate_that_blew_up():
    log, functions = feature_log(0), [*waves(0, 5), lambda x: 1e30 * x[:, [0, 1, 0]]]
    scaled = Dataset(log.state, log.action, 1024 * log.reward, log.next_state, log.done)
    small, large = (
        jfqi.select(functions, log, 0.9),
        jfqi.select([lambda x, f=f: 1024 * f(x) for f in functions], scaled, 0.9),
    )
    np.testing.assert_allclose(large.scores, 1024 * small.scores)
    assert small.ranking[-1] == 5 and small.resolution.max() < 1


class LossMatrix(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_continuous_states_get_the_loss_matrix_and_its_argmin(self):
        log, functions = feature_log(1), waves(1)
        functions.append(functions[0])
        q, y = on_rows(functions, log, 0.9)
        expected, found = ((q[None] - y[:, None]) ** 2).mean(2), jfqi.candidates(functions, log, batch_size=64)
        losses = self.variant(lambda c: jfqi.empirical_loss(c.F, c.F, c.data, 0.9))(found)
        np.testing.assert_allclose(losses, expected, rtol=1e-6)
        update = self.variant(lambda c: jfqi.empirical_update(c.F, c.F, c.data, 0.9))(found)
        np.testing.assert_array_equal(update.index, expected.argmin(1))


def test_tables_keep_their_losses_and_barred_actions_stay_out_of_the_max():
    mdp = random_mdp(2, barred=True, endings=True)
    log, F = jfqi.sample(jax.random.key(0), mdp, 500), np.random.default_rng(0).normal(size=(7, 6, 3))
    expected = oracles.losses(F, F, log, 0.9)
    unmarked = Dataset(log.state, log.action, log.reward, log.next_state, log.done)
    for found in jfqi.candidates(F, log), jfqi.candidates(np.where(mdp.allowed, F, -np.inf), unmarked):
        np.testing.assert_allclose(jfqi.empirical_loss(found.F, found.F, found.data, 0.9), expected, rtol=1e-12)
        assert not found.filled.any()
    minimax = jfqi.select(F, log, 0.9, rule="minimax").scores
    np.testing.assert_allclose(minimax, expected.diagonal() - expected.min(1), atol=1e-12)


def test_a_logged_action_that_a_candidate_bars_gets_its_least_value():
    found = jfqi.candidates([[[3], [-np.inf], [-2]]], FORK)
    assert found.F[0, found.data.state, 0].tolist() == [3, 3, -2, -2] and found.filled.sum() == 2


def test_each_distinct_state_is_evaluated_once_in_batches_under_the_callers_flags():
    calls = []

    def spy(states):
        calls.append((len(states), jnp.zeros(1).dtype))
        states[:] = 0
        return np.zeros((len(states), 1))

    path = np.arange(11.0)[:, None]
    log = Dataset(path[:-1], [0] * 10, [1.0] * 10, path[1:])
    found = jfqi.select([spy, lambda x: -x], log, 1, rule="residual", batch_size=4)
    assert calls == [(4, jnp.zeros(1).dtype)] * 2 + [(3, jnp.zeros(1).dtype)]
    assert found.scores.tolist() == [1, 0]


def test_jax_and_scikit_learn_candidates():
    linear_model = pytest.importorskip("sklearn.linear_model")
    log, w = feature_log(0), np.random.default_rng(0).normal(size=(2, 3))
    model = linear_model.LinearRegression().fit(log.state, log.state @ w)
    F = jfqi.candidates([lambda x: x @ w, jax.jit(lambda x: x @ w), model], log).F
    np.testing.assert_allclose(F[1:], F[[0, 0]], atol=1e-5)


def test_a_pytorch_module_runs_without_dropout_and_is_left_as_it_was():
    torch = pytest.importorskip("torch")
    net, log = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.Dropout(0.5)), feature_log(0)
    w = net[0].weight.detach().numpy().T
    F = jfqi.candidates([lambda x: x @ w, net, lambda x: net[0](torch.tensor(x).float())], log).F
    np.testing.assert_allclose(F[1:], F[[0, 0]], atol=1e-5)
    assert net.training and net[1].training


def test_fits_and_their_kept_iterates():
    log = balanced_log(trap()[0])
    fit = jfqi.fqi(jfqi.regressors.Table(), log, 0.9, 30, keep=True)
    found = jfqi.select([*fit.iterates, fit], log, 0.9, rule="residual")
    assert found.index == 29 and found.scores[30] == found.scores[29]


def test_the_minimax_statistic_cannot_see_a_bad_fixed_point():
    mdp, F = trap()
    found = jfqi.select(F, balanced_log(mdp, 200_000), 0.9, rule="minimax", reward_range=(0, 1))
    assert found.scores == pytest.approx([0.625, 0, 0]) and found.index == 1
    # The radius is 100 √(2 log(9 / 0.05) / n), which passes 0.625 at n = 265,880.
    assert found.refuted.tolist() == [True, False, False]
    for repeats, refuted in (132_900, False), (133_000, True):
        assert (
            jfqi.select(F, balanced_log(mdp, repeats), 0.9, rule="residual", reward_range=(0, 1)).refuted[0] == refuted
        )


def test_trajectories_pay_for_their_random_length():
    mdp, F = trap()
    log = balanced_log(mdp, 200_000)
    log = Dataset(log.state, log.action, log.reward, log.next_state, log.done, np.arange(len(log)))
    assert not jfqi.select(F, log, 0.9, rule="residual", reward_range=(0, 1)).refuted.any()


def test_returns_on_features_are_checked_against_value_range():
    walk = np.arange(4.0)[:, None] * np.ones((1, 2))
    log = Dataset(walk[:-1], [0] * 3, [1] * 3, walk[1:], episode=[0] * 3)
    with pytest.raises(ValueError, match="at least 3, outside value_range"):
        jfqi.select([lambda x: x[:, :1]], log, 1, reward_range=(0, 1), value_range=(0, 2))


def test_q_star_is_not_refuted_whatever_its_rivals_are():
    mdp = MDP.from_outcomes([0, 0], [0, 0], [0, 0], [0.5, 0.5], [0, 1], [True, True], gamma=1)
    F, ranges = np.array([0.5, 0.45, 0.55, 1e9, -0.2])[:, None, None], {"reward_range": (0, 1), "value_range": (0, 1)}
    logs = [jfqi.sample(jax.random.key(seed), mdp, 5000) for seed in range(40)]
    refuted = np.array([jfqi.select(F, log, 1, rule="minimax", **ranges).refuted for log in logs])
    assert not refuted[:, 0].any() and refuted[:, 3:].all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"functions": []}, "no candidates"),
        ({"functions": np.sin}, "a list of Q-functions"),
        ({"functions": [np.sin]}, r"Candidate 0 gave shape \(3,\)"),
        ({"functions": [np.zeros((2, 1))]}, "table of 2 states, but the log has state 2"),
        ({"functions": [np.zeros((3, 1)), np.zeros((3, 2))]}, "Candidate 1 gives 2 action values"),
        ({"functions": [[[0], [np.nan], [0]]]}, "Candidate 0 is nan in state 1, action 0"),
        ({"functions": [np.full((3, 1), -np.inf)]}, "-inf on the whole log"),
        ({"functions": [np.full((3, 1), 1e200)]}, "too large"),
        ({"data": feature_log(0)}, "for state ids a table"),
        ({"rule": "best"}, "rule is 'best'"),
        ({"resolutions": [0.1, 0]}, "positive bin widths"),
        ({"reward_range": (0, 1)}, "outside reward_range"),
        ({"reward_range": (-1, 1)}, "declare value_range"),
        ({"value_range": (-1, 1)}, "pass both"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        jfqi.select(**{"functions": FORK_TABLES, "data": FORK, "gamma": 1} | change)


def test_a_dict_of_candidates_is_refused_as_a_dict():
    with pytest.raises(jfqi.InputError, match="a list of Q-functions, not one dict"):
        jfqi.candidates({"zero": lambda x: 0 * x}, feature_log(0))


def test_bvft_doubts_a_winner_that_is_no_better_than_a_constant():
    # One state pays 1 for ever, and Q* is 100. Another, seldom seen, ends at once.
    log = Dataset([0] * 9990 + [1] * 10, [0] * 10_000, [1.0] * 10_000, [0] * 10_000, [False] * 9990 + [True] * 10)
    untrained, rough, exact = [[2], [1]], [[100], [60]], [[100], [1]]
    found = jfqi.select([untrained, rough], log, 0.99)
    assert found.scores == pytest.approx([0.98, 59 * 0.001**0.5], rel=1e-3)
    assert found.ranking.tolist() == [1, 0] and "cannot tell" in found.doubt and "doubt=" in repr(found)
    found = jfqi.select([untrained, rough, exact], log, 0.99)
    assert found.index == 2 and found.doubt is None
