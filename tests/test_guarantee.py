"""The sharp guarantee against exact probabilities, against an independent simulation, and on bad input."""

import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jfqi
from jfqi import MDP
from jfqi._sharp import fences, steps
from jfqi._sharp.prover import Prover
from tests import oracles
from tests.instances import ARMS, GUESSES, cyc, random_mdp, trap

KEY = jax.random.key(0)


def row_losses(mdp, F, first, shares=None):
    """[N + 1, N, K]: each member's squared error on each outcome, for each member as the target and then f₀."""
    o = mdp.outcomes
    targets = np.concatenate([F, first[None]])
    values = oracles.values(targets, mdp.allowed) if shares is None else (targets * shares).sum(-1)
    y = o.reward + mdp.gamma * ~o.done * values[:, o.next_state]
    return (F.reshape(len(F), -1)[None, :, o.pair] - y[:, None]) ** 2


def last_iterates(losses, counts, iterations):
    """FQI on each log, which is given by its count of each outcome. The sums run in one order, so twins tie."""
    index = np.full(len(counts), -1)
    for _ in range(iterations):
        index = (losses[index] * counts[:, None]).sum(-1).argmin(1)
    return index


def chances(mdp, rho):
    return rho.ravel()[mdp.outcomes.pair] * mdp.outcomes.probability


def small_case(seed, S, branching, members):
    """Every case of one size has the same shapes, and so shares a compilation."""
    rng = np.random.default_rng(seed)
    mdp = random_mdp(seed, S, 2, rng.choice([0.5, 0.9]), branching, endings=True)
    path = oracles.orbit(mdp, 4)
    F = path[rng.integers(4, size=members)] + rng.choice([0, 0.1, 1], (members, 1, 1)) * rng.normal(
        size=(members, S, 2)
    )
    if seed % 3 == 0:
        F = np.round(F * 2) / 2
    return mdp, F, rng.dirichlet(np.full(2 * S, 3)).reshape(S, 2), F[0] * (seed % 2), int(rng.integers(1, 6))


def prover(F, mdp, iterations, rho=None):
    with jax.enable_x64():
        found = Prover(F, mdp, iterations, mdp.allowed / mdp.allowed.sum() if rho is None else rho, None, None, int)
        found.steps.open(np.arange(len(found.steps.rates)))
    return found


def test_arms():
    found = jfqi.guarantee(GUESSES, ARMS, [295, 296, 300], iterations=3)
    np.testing.assert_allclose(found.loss, [0.1, 0, 0])
    assert [members.tolist() for members in found.members] == [[0, 1], [1], [1]]
    one = jfqi.guarantee(GUESSES, ARMS, 300, iterations=3)
    assert one.failure == found.failure[2] == pytest.approx(0.047547, abs=1e-6)
    assert one.failure >= (0.5 + math.sqrt(0.24)) ** 300
    assert (one.step.source, one.step.member, one.step.expected, one.step.probability) == (-1, 0, 1, one.failure)
    assert repr(one).startswith(
        "Guarantee(loss=0, failure=0.0475475, n=300, members=[1], step=Step(source=-1, member=0"
    )
    pulls = np.arange(301)
    assert stats.binom.pmf(pulls, 300, 0.5) @ stats.binom.cdf(pulls // 2, pulls, 0.6) == pytest.approx(
        0.007588, abs=1e-6
    )


@pytest.mark.parametrize("can_fence", [True, False])
def test_it_is_never_below_the_exact_probability(can_fence, monkeypatch):
    if not can_fence:
        monkeypatch.setattr(fences, "_MOST_STEPS", 0)
        monkeypatch.setattr(steps, "_EXACT_WORK", 0)
    sizes = [1, 4, 20, 40]
    logs = {n: np.array([(*c, n - sum(c)) for c in np.ndindex(*[n + 1] * 3) if sum(c) <= n]) for n in sizes}
    tightest = 0
    for seed in range(20):
        mdp, F, rho, first, k = small_case(seed, *((1, 2), (2, 1))[seed % 2], 5)
        shares = np.tile([0.3, 0.7], (mdp.num_states, 1)) if seed % 4 > 1 else None
        found = jfqi.guarantee(F, mdp, sizes, iterations=k, rho=rho, init=first, delta=0.6, policy=shares)
        losses = row_losses(mdp, F, first, shares)
        for n, members, failure in zip(sizes, found.members, found.failure, strict=True):
            outside = ~np.isin(last_iterates(losses, logs[n], k), members)
            exact = stats.multinomial.pmf(logs[n], n, chances(mdp, rho)) @ outside
            assert exact <= failure <= 0.6, (seed, n)
            tightest = max(tightest, exact / (failure or 1))
    assert tightest > 0.05


def test_no_simulation_contradicts_it():
    sizes = [10, 100, 1000, 10_000]
    failures = informative = 0
    for seed in range(200):
        mdp, F, rho, first, k = small_case(seed, 3, 2, 12)
        found = jfqi.guarantee(F, mdp, sizes, iterations=k, rho=rho, init=first, delta=0.3)
        losses = row_losses(mdp, F, first)
        best = mdp.start @ oracles.optimal_q(mdp, 400).max(1)
        regret = np.array([best - mdp.start @ oracles.policy_values(mdp, f.argmax(1)) for f in F])
        rng = np.random.default_rng(seed)
        for n, loss, members, failure in zip(sizes, found.loss, found.members, found.failure, strict=True):
            last = last_iterates(losses, rng.multinomial(n, chances(mdp, rho), 300), k)
            outside = np.count_nonzero(~np.isin(last, members))
            assert stats.binom.sf(outside - 1, 300, failure) > 1e-5, (seed, n)
            assert loss == pytest.approx(regret[members].max(), abs=1e-9)
            failures += outside
            informative += loss < regret.max() - 1e-9
    assert failures > 50 and informative > 300


@pytest.mark.parametrize("exact", [True, False])
def test_each_rate_is_just_below_that_of_the_best_rival(exact, monkeypatch):
    monkeypatch.setattr(steps, "_EXACT_WORK", 2**26 * exact)
    mdp, F, rho, _, _ = small_case(1, 3, 2, 12)
    graph = prover(F, mdp, 1, rho).steps
    losses = row_losses(mdp, F, 0 * F[0])[graph.source[:4]][:, graph.index]
    mass = chances(mdp, rho)

    def rate(z):
        return -optimize.minimize_scalar(lambda t: np.log(mass @ np.exp(-np.exp(t) * z)), bounds=(-30, 4)).fun

    for own, row in zip(losses, graph.rates, strict=False):
        best = np.array([max(rate(member - rival) for rival in own) for member in own])
        nearest = np.array([rate(member - own[np.argmin(own @ mass)]) for member in own])
        small = best < 1
        assert (row[small] <= best[small] + 1e-12).all()
        assert (row[small] >= (0.99 if exact else 0.2) * nearest[small] - 1e-12).all()


def test_entry_rates_are_those_of_the_easiest_path():
    for seed in range(5):
        mdp, F, rho, _, _ = small_case(seed, 3, 2, 12)
        graph = prover(F, mdp, 1, rho).steps
        entry = graph.rates[0]
        for k in range(1, 7):
            np.testing.assert_array_equal(fences.Fences(graph, k, None).entry, entry)
            entry = np.maximum(entry[:, None], graph.rates[graph.target]).min(0)


def test_rounding_never_helps():
    """Members near 1e9 that differ by a few units in the last place, beside one that moves the centre."""
    mdp = MDP.from_outcomes([0] * 3, [0, 0, 1], [0] * 3, [0.5, 0.5, 1], [1e9 + 1, 1e9 - 1, 0], [1] * 3, gamma=0.9)
    entries = [*(1e9 + np.array([0, 2.0**-23, -(2.0**-22), 1e-5, 1e-3, 0.1])), *range(7)]
    graph = prover(np.array([[[entry, 0]] for entry in entries]), mdp, 1).steps
    for entry, rate in zip(entries[:6], graph.rates[0], strict=False):
        # A member wins only if the mean reward is past its midpoint with a rival, and at most the member itself.
        d = float(Fraction(entry) - 10**9)
        assert rate <= d * d / 4 * 1.01
    assert graph.rates[0, 5] > 0.1**2 / 17
    for scale in (1e-130, 1e150):
        mdp = MDP.from_outcomes([0] * 3, [0, 0, 1], [0] * 3, [0.6, 0.4, 1], [scale, 0, scale / 2], [1] * 3, gamma=0.9)
        assert jfqi.guarantee(GUESSES * scale, mdp, 300, iterations=1).failure == pytest.approx(0.047547, abs=1e-6)


def test_ties_and_twins_go_to_the_lowest_index():
    sure = MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [1, 0.5], [1, 1], gamma=1)
    found = jfqi.guarantee(GUESSES[::-1], sure, 1, iterations=2)
    assert (found.loss, found.failure, found.members.tolist(), found.step) == (0, 0, [0], None)
    # The wrong member now wins any log that misses action 0.
    found = jfqi.guarantee(GUESSES, sure, [4, 5], iterations=2)
    assert found.loss == pytest.approx([0.5, 0]) and 2**-5 <= found.failure[1] < 2**-5 * 1.001
    twins = np.array([[[0, 0.5]], [[1, 2]], [[1, 0.5]]])
    found = jfqi.guarantee(twins, ARMS, 10**6, iterations=2, rho=[[1, 0]])
    assert found.members.tolist() == [1] and found.loss == pytest.approx(0.1)
    level = jfqi.guarantee([[[0.5, 0.25]], [[0.5, 0.75]]], sure, 2**53, iterations=1)
    assert level.members.tolist() == [0, 1]


def test_traps_cycles_and_many_iterations():
    mdp, F = trap()
    assert jfqi.guarantee(F, mdp, 1000, iterations=50).loss == pytest.approx(4)
    assert jfqi.guarantee(F, mdp, 1000, iterations=50, init=F[2]).loss == 0
    mdp, F = cyc()
    for k in (1, 2, 10**9 + 1, 10**9):
        found = jfqi.guarantee(F, mdp, 10**6, iterations=k)
        assert found.members.tolist() == [2 - k % 2] and found.loss == pytest.approx(1 - k % 2)


def test_a_fixed_policy_and_an_endless_one():
    found = jfqi.guarantee(GUESSES, ARMS, [10, 1000], iterations=1, policy=[0])
    np.testing.assert_allclose(found.loss, [0.6, 0.4])
    loop = MDP.from_outcomes([0, 0], [0, 1], [0, 0], [1, 1], [-1, 0], [0, 1], gamma=1)
    assert jfqi.guarantee([[[1, 0]], [[-1, 0]]], loop, [1, 100], iterations=1).loss.tolist() == [np.inf, 0]


def test_episodes_against_the_exact_probability():
    """An episode pulls the first arm, and after a win pulls it once more. So its rows are not independent."""
    mdp = MDP.from_outcomes(
        [0, 0, 1, 1], [0] * 4, [1, 0, 0, 0], [0.6, 0.4, 0.6, 0.4], [1, 0, 1, 0], [0, 1, 1, 1], gamma=0, start=[1, 0]
    )
    F = np.array([[[0.0], [0]], [[1], [1]]])
    for n in (300, 600):
        found = jfqi.guarantee(F, mdp, n, iterations=1, rho=[[0.5], [0.3]], episodic=True, delta=0.5)
        # An episode's wins less its losses are −1, 0 or 2.
        law = np.ones(1)
        for _ in range(n):
            law = np.convolve(law, [0.4, 0.24, 0, 0.36])
        assert found.members.tolist() == [1]
        assert law[: n + 1].sum() < found.failure == pytest.approx((0.2 + 1.6 * math.sqrt(0.24)) ** n, rel=1e-5)


def test_a_large_class_is_refused_unread():
    for F in (np.broadcast_to(np.nan, (10**6, 1, 2)), jfqi.GridClass(np.arange(10**5), [0], 2)):
        with pytest.raises(jfqi.TooLarge, match="limit of 20,000"):
            jfqi.guarantee(F, ARMS, 10, iterations=1)
    grid = jfqi.GridClass([0.4, 0.5, 0.6], [0], 2)
    assert jfqi.guarantee(grid, ARMS, 10**4, iterations=1).members.tolist() == [7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 0.5}, "whole number"),
        ({"iterations": 0}, "iterations"),
        ({"delta": 1}, "delta"),
        ({"F": [[[np.nan, 0]]]}, r"F\[0, 0, 0\] is nan"),
        ({"F": np.zeros((2, 2, 2))}, "shape"),
        ({"rho": [[1, 1]]}, "sums to 2"),
        ({"rho": [[1, 1]], "episodic": True}, "sums to 2"),
        ({"episodic": True}, "pass rho"),
        ({"policy": [2]}, "action 2"),
        ({"init": [[np.inf, 0]]}, "finite"),
        ({"mdp": GUESSES, "F": ARMS}, r"the order is guarantee\(F, mdp"),
        ({"mdp": GUESSES}, "must be a jfqi.MDP"),
        ({"F": jfqi.regressors.Table()}, "not a finite class"),
        ({"episodic": "no"}, "True or False"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(jfqi.InputError, match=message):
        jfqi.guarantee(**{"F": GUESSES, "mdp": ARMS, "n": 10, "iterations": 1, **change})


def test_the_sample_complexity_of_arms():
    found = jfqi.sample_complexity(KEY, GUESSES, ARMS, 0.05, iterations=1)
    assert found.guaranteed == 296 and found.refusal is None
    assert 64 < found.lower <= 143 <= found.upper < 296
    assert found.lower == found.observed.lower <= found.observed <= found.upper
    for n, least, most in zip(found.n[found.n < 10**4], *found.band, strict=False):
        pulls = np.arange(n + 1)
        assert least <= stats.binom.pmf(pulls, n, 0.5) @ stats.binom.cdf(pulls // 2, pulls, 0.6) <= most
    rate = -math.log(0.5 + math.sqrt(0.24))
    np.testing.assert_allclose(found.guaranteed_curve, np.ceil(-np.log(found.chances) / rate), atol=1)
    assert jfqi.sample_complexity(KEY, GUESSES, ARMS, 0.2, iterations=1).guaranteed == 1


def test_the_three_figures_are_in_order_and_each_can_be_infinite():
    mdp = jfqi.problems.chain(3, gamma=0.7)
    F = jfqi.closed_class(mdp, jfqi.perturbed_class(KEY, jfqi.solve(mdp).q, 12, 0.5))
    found = jfqi.sample_complexity(KEY, F, mdp, 0.03, iterations=30, repeats=256)
    assert found.lower < found.guaranteed < 30 * found.observed < found.theory < np.inf
    assert jfqi.guarantee(F, mdp, found.guaranteed, iterations=30).loss <= 0.03
    assert jfqi.guarantee(F, mdp, found.guaranteed - 1, iterations=30).loss > 0.03
    stuck = jfqi.sample_complexity(KEY, GUESSES[:1], ARMS, 0.05, iterations=1, repeats=64)
    assert stuck.observed == stuck.guaranteed == stuck.theory == np.inf and stuck.lower > 10**12
    assert "No size" in stuck.refusal


def test_the_sample_complexity_of_a_grid_and_of_an_algorithm():
    grid = jfqi.GridClass(np.linspace(0, 1, 1001), [0], 2)
    found = jfqi.sample_complexity(KEY, grid, ARMS, 0.05, iterations=1, repeats=512)
    assert found.lower <= 143 <= found.upper < 500 and "limit" in found.refusal

    def wary(F, counts, gamma):
        return (counts.visits.sum() >= 100).astype(int)

    own = jfqi.sample_complexity(KEY, GUESSES, ARMS, 0.05, algorithm=wary, repeats=512)
    assert 90 < own.lower <= 100 <= own.observed == own.upper < 110
    assert own.guaranteed == own.theory == np.inf


def test_a_hump_of_failures_between_the_first_sizes_is_found():
    def stumbling(F, counts, gamma):
        """It fails on 3.8% of the logs of 16 rows, and on all logs of 17 to 40."""
        n = counts.visits.sum()
        return 1 - ((n == 16) & (counts.visits[0, 0] <= 4) | (n > 16) & (n <= 40)).astype(int)

    found = jfqi.sample_complexity(KEY, GUESSES, ARMS, 0.05, algorithm=stumbling)
    assert found.lower <= 41 <= found.observed <= found.upper <= 64
    assert (found.band[1, found.n >= found.upper] <= 0.05).all()


def test_the_sample_complexity_of_an_evaluation():
    # The estimate is 1 or 0.6, and the wrong one wins if at least 80% of the pulls pay.
    F = np.array([[[1, 0.5]], [[0.6, 0.5]]])
    found = jfqi.sample_complexity(KEY, F, ARMS, 0.1, iterations=1, policy=[0], rho=[[1, 0]])
    rate = 0.8 * math.log(0.8 / 0.6) + 0.2 * math.log(0.2 / 0.4)
    assert found.guaranteed == math.ceil(math.log(20) / rate)
    exact = stats.binom.sf(0.8 * found.n - 0.01, found.n, 0.6)
    untied = found.n % 5 > 0
    assert ((found.band[0] <= exact) & (exact <= found.band[1]))[untied].all()
