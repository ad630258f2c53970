"""The analysis, the bounds and the certificates under outliers, other labels, tracing and other libraries' models."""

import dataclasses
import warnings
from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jfqi
from jfqi import MDP, Dataset, InputError, bounds, plots
from jfqi._model.labels import Labels, Names
from jfqi._search import storage
from jfqi.regressors import KNN, Table
from tests.instances import balanced_log, cyc, random_mdp
from tests.test_interfaces import Bits
from tests.test_theory_coverage import long_sweep, markov_chain
from tests.test_trust_select import FORK, feature_log, waves

KEY = jax.random.key(0)


def test_a_bound_above_the_worst_policys_loss_is_vacuous():
    mdp = jfqi.problems.chain(3, gamma=0.7)
    with jax.debug_nans(True):
        result = jfqi.analyze(mdp, jfqi.closed_class(mdp), jfqi.sample(KEY, mdp, 10**6), iterations=40)
    values = [jfqi.evaluate(mdp, policy).value for policy in np.ndindex(2, 2, 2)]
    assert result.worst_loss == pytest.approx(max(values) - min(values)) == pytest.approx(0.318, abs=1e-3)
    assert result.worst_loss < result.bound < np.ptp(result.assumptions.value_range) and result.vacuous
    assert not dataclasses.replace(result, bound=0.3).vacuous


@pytest.mark.parametrize(("start", "worst_loss"), [([1, 0], 1), ([0, 1], np.inf)])
def test_at_gamma_one_only_a_reachable_loop_makes_the_worst_loss_infinite(start, worst_loss):
    columns = [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 1, 1], [1] * 4, [1, 2, -1, 0], [1, 1, 0, 1]
    mdp = MDP.from_outcomes(*columns, gamma=1, start=start)
    with jax.debug_nans(True):
        assert jfqi.analyze(mdp, np.zeros((3, 2, 2)), balanced_log(mdp), iterations=2).worst_loss == worst_loss


@pytest.mark.parametrize("leak", [1e-9, 1e-15, 1e-18, 1e-200])
def test_the_slowest_leak_counts_in_full(leak):
    found = jfqi.concentrability(markov_chain([[1 - leak, leak], [0, 1]], [1, 0]), [[1 - 1e-6], [1e-6]])
    assert 1e6 <= found.upper < 1.000001e6
    # The leak may also come from a cycle, and split on its way.
    P = [[0, 1, 0, 0], [1 - 4 * leak, 0, leak, 3 * leak], [0, 0, 1, 0], [0, 0, 0, 1]]
    assert (jfqi.concentrability(markov_chain(P, [1, 0, 0, 0]), horizon=9).reach.upper >= [1, 1, 0.25, 0.75]).all()


def test_a_policy_that_waits_does_not_widen_the_bracket():
    # States 0 and 1 can swap for ever, or leave by a lottery between two absorbing states.
    columns = [0, 1, 1, 1, 2, 3], [0, 0, 1, 1, 0, 0], [1, 0, 2, 3, 2, 3], [1, 1, 0.3, 0.7, 1, 1], [0] * 6
    found = jfqi.concentrability(MDP.from_outcomes(*columns, gamma=1, start=[0.9, 0.1, 0, 0]))
    assert found.reach.upper == pytest.approx([0.9, 0.9, 0.3, 0.7], rel=1e-10)


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 7]))
def test_upper_ends_hold_in_exact_arithmetic(seed, horizon):
    rng = np.random.default_rng(seed)
    P = rng.random((4, 2, 4)) * (rng.random((4, 2, 4)) < 0.25) + np.eye(4)[rng.integers(4, size=(4, 2))]
    P[3] = np.eye(4)[3]
    mdp = MDP.from_arrays(P / P.sum(2, keepdims=True), np.zeros((4, 2)), gamma=0.9, start=rng.dirichlet([1] * 4))
    found = jfqi.concentrability(mdp, horizon=horizon)
    exact = np.vectorize(Fraction)
    law = exact(mdp.outcomes.probability.reshape(4, 2, 4))
    law /= law.sum(2, keepdims=True)
    W = np.eye(4, dtype=int).astype(object)
    for _ in range(12):
        assert (exact(mdp.start) @ W / exact(mdp.start).sum() <= exact(found.reach.upper)).all()
        W = (law @ W).max(1)
    later = 8 * long_sweep(mdp, 400)[horizon + 1 :].max(1)
    assert found.tail.lower - 1e-12 <= later.min() and later.max() <= found.tail.upper + 1e-12


def home_and_trap(cost):
    """At home, action 1 is better by 1/2. Half of the episodes start in a trap, which home cannot reach."""
    columns = [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 1, 1], [1] * 4, [1, 1.5, cost, cost], [1, 1, 0, 0]
    return MDP.from_outcomes(*columns, gamma=0.5)


@pytest.mark.parametrize("cost", [-1, -1e15])
def test_a_trap_hides_no_loss_and_no_wrong_reward(cost):
    mdp = home_and_trap(cost)
    F = np.array([[[1.3, 1.2], [2 * cost] * 2], [[0, 2], [2 * cost] * 2], [[9, 9], [2 * cost] * 2]])
    log = balanced_log(mdp, 100)
    result = jfqi.analyze(mdp, F, log, iterations=3, init=F[2])
    assert (result.suboptimality, result.worst_loss, result.refusals) == (0.25, 0.25, ())
    runs = jfqi.replicate(KEY, mdp, F, [200, 2000], iterations=3, repeats=4, init=F[2])
    assert (runs.suboptimality == 0.25).all() and runs.error == pytest.approx(0.3 / 2**0.5)
    swapped = dataclasses.replace(log, action=1 - log.action)
    assert "state 0, action 0 pays 1.5" in jfqi.analyze(mdp, F, swapped, iterations=3).refusals[0]
    raised = dataclasses.replace(log, reward=log.reward + 1)
    assert "outside" in jfqi.analyze(mdp, F, raised, iterations=3).refusals[0]


def test_a_far_end_of_value_range_loosens_no_certificate_and_no_check():
    log = Dataset([0] * 2000, [0] * 2000, [1.0] * 2000, [0] * 2000, [0, 1] * 1000)
    known = {"reward_range": (0, 1), "start": [1], "shape": (1, 1)}
    near, far = (jfqi.certify(log, 1, [0], value_range=(0, top), **known) for top in (10, 1e15))
    assert 2 < near.upper < 2.5 and far.upper == pytest.approx(near.upper, rel=1e-8)
    known["reward_range"] = (-1, 1)
    for top, message in (0.5, "return from row"), (1.5, "state 0, action 0 is worth at least"):
        with pytest.raises(InputError, match=message):
            jfqi.certify(log, 1, [0], value_range=(-1e15, top), **known)


def test_a_trap_changes_neither_the_resolutions_nor_a_filled_value():
    tables = np.array([[0, 1, -1], [0, 0.5, -0.5], [0, 0, 0]])[..., None]
    trapped = np.pad(tables, ((0, 0), (0, 1), (0, 0)), constant_values=-1e12)
    log = Dataset([0, 0, 1, 2, 3], [0] * 5, [0, 0, 1, -1, -1e12], [1, 2, 0, 0, 0], done=[0, 0, 1, 1, 1])
    clean, found = jfqi.select(tables, FORK, 1), jfqi.select(trapped, log, 1)
    np.testing.assert_allclose(found.scores, clean.scores * 0.8**0.5, atol=1e-9)
    trapped[0, 0] = -np.inf
    finite = jfqi.candidates(trapped, log)
    assert finite.F[finite.filled].tolist() == [-1]


def named(states, actions):
    return Labels(Names(tuple(f"s{state}" for state in states)), Names(tuple(f"a{action}" for action in actions)))


def relabelled(log, seed):
    """The same rows, under ids in another order."""
    rng = np.random.default_rng(seed)
    S, A = log.allowed.shape
    return log.in_ids_of(named(rng.permutation(S), rng.permutation(A)), (S, A), "The copy")


@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_relabelling_changes_nothing(seed):
    mdp = dataclasses.replace(random_mdp(1, 4, 3, 0.5, barred=True), labels=named(range(4), range(3)))
    train, log = (jfqi.sample(jax.random.key(seed + k), mdp, 3000) for k in range(2))
    other = relabelled(log, seed)
    fit = jfqi.fqi(Table(), train, 0.5, 3, keep=True)
    foreign = jfqi.fqi(Table(), relabelled(train, seed + 1), 0.5, 3, keep=True)

    F = np.random.default_rng(seed).random((5, 4, 3))
    expected = jfqi.analyze(mdp, F, log, iterations=3, init=fit).ladder
    for data in other, jfqi.count(other):
        found = jfqi.analyze(mdp, F, data, iterations=3, init=foreign, independent=True)
        np.testing.assert_allclose(found.ladder, expected, atol=1e-9)
    trips = jfqi.rollout(KEY, mdp, fit.policy, 50, 2)
    found = jfqi.analyze(mdp, F, relabelled(trips, seed), iterations=3, behaviour=foreign.policy, horizon=2)
    np.testing.assert_allclose(found.rho, jfqi.occupancy(mdp, np.asarray(fit.policy), 2).mean(0))

    plain = jfqi.certify(log, 0.5, np.asarray(fit.policy), reward_range=(-1, 1), start=[0.25, 0, 0.75, 0])
    for policy in foreign, foreign.policy:
        found = jfqi.certify(other, 0.5, policy, reward_range=(-1, 1), start={"s2": 0.75, "s0": 0.25})
        assert (found.lower, found.upper) == pytest.approx((plain.lower, plain.upper))
        assert jfqi.evaluate(mdp, found.policy).value == jfqi.evaluate(mdp, plain.policy).value

    expected = jfqi.select([np.asarray(fit.q)] * 2 + [f.table for f in fit.iterates], log, 0.5).scores
    np.testing.assert_allclose(jfqi.select([foreign, foreign.q, *foreign.iterates], other, 0.5).scores, expected)


def test_what_cannot_be_matched_is_refused_by_its_label():
    mdp = dataclasses.replace(cyc()[0], labels=named([0, 1], [0, 1]))
    log = dataclasses.replace(balanced_log(mdp), labels=mdp.labels)
    fit = jfqi.fqi(Table(), log, 0.5, 9)
    for labels, message in (named([0, 7], [0, 1]), "no state 's7'"), (named([0, 1], [7, 1]), "no action 'a7'"):
        stranger = dataclasses.replace(log, labels=labels)
        with pytest.raises(InputError, match=f"The model has {message}"):
            jfqi.analyze(mdp, cyc()[1], stranger, iterations=2)
        with pytest.raises(InputError, match=f"Candidate 0 has {message}"):
            jfqi.select([fit], stranger, 0.5)
        with pytest.raises(InputError, match=r"s7|a0"):
            jfqi.certify(stranger, 0.5, fit, reward_range=(0, 2), start=[1, 0])
    with pytest.raises(InputError, match="start: the log has no state 's7'"):
        jfqi.certify(log, 0.5, reward_range=(0, 2), start={"s7": 1})
    refusals = jfqi.analyze(mdp, cyc()[1], log, rho=[[0.5, 0.5], [0, 0]], iterations=2).refusals
    assert "state s1, action a0 has 1 rows" in refusals[0] and "action a0 in the reachable state s1" in refusals[1]


def test_an_action_that_only_the_candidate_knows_stays_in_its_max():
    log = Dataset([0], [0], [0.0], [1], allowed=[[1], [1]], labels=named([0, 1], [1]))
    finite = jfqi.candidates([named([1, 0], [0, 1]).tag(np.array([[7.0, 2], [3, 4]]))], log)
    assert finite.F.ravel().tolist() == [4, 7]


def test_features_are_matched_by_name():
    pandas = pytest.importorskip("pandas")
    linear_model = pytest.importorskip("sklearn.linear_model")
    log = dataclasses.replace(feature_log(0), labels=Labels(features=("x", "v")))
    flipped = dataclasses.replace(
        log, state=log.state[:, ::-1], next_state=log.next_state[:, ::-1], labels=Labels(features=("v", "x"))
    )
    fit = jfqi.fqi(KNN(), log, 0.9, 2)
    model = linear_model.Ridge().fit(pandas.DataFrame(log.state, columns=["x", "v"]), fit.predict(log.state))
    expected = jfqi.select([fit.predict, lambda x: x @ model.coef_.T + model.intercept_[None]], log, 0.9).scores
    np.testing.assert_allclose(jfqi.select([fit, model], flipped, 0.9).scores, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exported_scripted_and_frozen_modules(dtype):
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.Dropout(0.5)).to(getattr(torch, dtype))
    example = (torch.zeros(7, 2, dtype=getattr(torch, dtype)),)
    with warnings.catch_warnings(action="ignore"):
        models = [torch.jit.script(net), torch.jit.freeze(torch.jit.script(net.eval()))]
        for length in None, torch.export.Dim("m"), torch.export.Dim("m", min=5, max=64):
            program = torch.export.export(net, example, dynamic_shapes=({0: length},))
            models += [program, program.module()]
    weights = net[0].weight.detach().numpy().T
    F = jfqi.candidates([lambda x: x @ weights, *models], feature_log(0), batch_size=199).F
    np.testing.assert_allclose(F, np.broadcast_to(F[0], F.shape), atol=1e-5)
    assert models[0].training
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match="before you export"):
        jfqi.candidates([torch.export.export(net.train(), example)], feature_log(0))


def test_modules_that_cannot_give_values_are_refused_by_name():
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings(action="ignore"):
        normalising = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        exported = torch.export.export(normalising, (torch.randn(8, 2),))
    causes = {"before you export": exported, "returns a tuple": torch.nn.GRU(2, 3), "fails on": torch.nn.Linear(5, 3)}
    for cause, module in causes.items():
        with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match=f"Candidate 0.*{cause}"):
            jfqi.candidates([module], feature_log(0))


@pytest.mark.filterwarnings("ignore")
def test_d3rlpy_algorithms():
    algos = pytest.importorskip("d3rlpy").algos
    log = feature_log(0)
    for config in algos.DQNConfig, algos.DiscreteCQLConfig, algos.DiscreteSACConfig:
        algorithm = config().create()
        with pytest.raises(InputError, match="built or fitted"):
            jfqi.candidates([algorithm], log)
        algorithm.create_impl((2,), 3)
        finite = jfqi.candidates([algorithm], log)
        logged = algorithm.predict_value(log.state, log.action)
        best = np.max([algorithm.predict_value(log.next_state, np.full(len(log), a)) for a in range(3)], 0)
        np.testing.assert_allclose(finite.F[0, finite.data.state, 0], logged, atol=1e-6)
        np.testing.assert_allclose(finite.F[0, finite.data.next_state, 0][~log.done], best[~log.done], atol=1e-6)
    continuous = algos.SACConfig().create()
    continuous.create_impl((2,), 3)
    with pytest.raises(InputError, match="discrete actions"):
        jfqi.candidates([continuous], log)


def test_logs_of_similar_length_share_their_compilations():
    functions = [jax.jit(lambda x: x[:, [0, 1, 0]]), *waves(0, 2)]
    compiled = []

    def listener(event, duration, **_):
        compiled.append("backend_compile" in event)

    def compilations(lengths):
        compiled.clear()
        for n in lengths:
            with jax.debug_nans(True):
                jfqi.select(functions, feature_log(n, n), 0.9, reward_range=(0, 1))
        return sum(compiled)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        assert compilations(range(1060, 1064)) > 0
        assert compilations(range(1064, 1084)) == 0
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_every_kind_of_class_gives_the_answers_of_its_stack(tmp_path, monkeypatch):
    mdp = jfqi.problems.chain(2, slip=0.3, gamma=0.5)
    log, stack = jfqi.sample(KEY, mdp, 500), Bits(0.5).stack()
    np.save(tmp_path / "F.npy", stack)
    monkeypatch.setattr(storage, "STREAM_ENTRIES", 32)

    def answers(F):
        with jax.debug_nans(True):
            result = jfqi.analyze(mdp, F, log, iterations=4)
            runs = jfqi.replicate(KEY, mdp, F, 9, iterations=4, repeats=8)
        plain = bounds.jiang(F, 99, max_reward=1, concentrability=2, gamma=0.5, iterations=4)
        return np.hstack([result.ladder, result.deviation, result.errors.estimation, *runs.error, plain.slow])

    expected = answers(stack)
    mesh = jax.sharding.Mesh(jax.devices()[:1], "members")
    for F in Bits(0.5), np.load(tmp_path / "F.npy", "r"), jfqi.shard(stack, mesh):
        np.testing.assert_allclose(answers(F), expected)


def formulas(x):
    fit = {"spread": x["spread"], "inherent_error": x["epsilon"]}
    run = {"concentrability": x["C"], "gamma": x["gamma"], "init_error": 2.0}
    eta = bounds.radius(x["N"], x["n"], holds_init=x["N"] > 5, **fit).best
    needed = bounds.rows_needed(x["loss"], 9, iterations=20, **fit, **run)
    return bounds.loss_bound(eta, iterations=20, **run), needed, bounds.iterations_needed(x["loss"], eta, **run)


def test_the_formulas_agree_under_a_trace_and_make_no_nan():
    choices = {"spread": [0, 2], "epsilon": [0, 0.01], "C": [0, 3, np.inf], "gamma": [0, 0.5], "loss": [0, 1, 99]}
    choices |= {"N": [4, 9], "n": [1, 1e6]}
    grid = dict(zip(choices, np.reshape(np.meshgrid(*choices.values()), (len(choices), -1)), strict=True))
    expected = np.transpose([formulas(dict(zip(grid, row, strict=True))) for row in zip(*grid.values(), strict=True)])
    with jax.debug_nans(True):
        np.testing.assert_allclose(jax.vmap(formulas)(grid), expected, rtol=1e-5)
        np.testing.assert_allclose(jax.jit(jax.vmap(formulas))(grid), expected, rtol=1e-5)
        slopes = jax.vmap(jax.grad(lambda x: formulas(x)[0]))(grid)
    assert np.isfinite(list(slopes.values()))[:, grid["C"] < np.inf].all()
    point = {"spread": 2.0, "epsilon": 0.01, "C": 3.0, "gamma": 0.5, "loss": 1.0, "N": 9, "n": 1e3}
    for name in "spread", "epsilon", "C", "gamma", "n":
        low, high = (formulas(point | {name: point[name] * (1 + step)})[0] for step in (-1e-6, 1e-6))
        slope = jax.grad(lambda value, name=name: formulas(point | {name: value})[0])(point[name])
        assert slope == pytest.approx((high - low) / (2e-6 * point[name]), rel=1e-4)


def test_a_traced_class_outside_jiangs_range_gets_no_bound():
    plain = jax.jit(lambda F: bounds.jiang(F, 99, max_reward=1, concentrability=2, gamma=0.5, iterations=4).best)
    for make in lambda top: np.array([[[0.0]], [[top]]]), lambda top: jfqi.GridClass([0.0, top], [0], 1):
        assert np.isfinite(plain(make(2.0))) and np.isnan(plain(make(2.1)))


def test_records_print_their_headlines_and_plots_name_the_record_that_they_need():
    mdp, F = cyc()
    log = balanced_log(mdp, 9)
    analysis = jfqi.analyze(mdp, F, log, iterations=2)
    records = {
        "Analysis(suboptimality=1, sharp_bound=1, bound=": analysis,
        "Coverage(lower=4, upper=4, ": analysis.assumptions.coverage,
        "Replication(n=[9], rms=": jfqi.replicate(KEY, mdp, F, 9, iterations=2, repeats=4),
        "Certificate(lower=": jfqi.certify(log, 0.5, reward_range=(0, 2), start=[1, 0]),
        "Selection(index=": jfqi.select(F, log, 0.5),
    }
    for opening, record in records.items():
        headline = str(record).split(", doubt=")[0]
        assert headline.startswith(opening) and len(headline) < 200 and len(str(record)) < 300
    needs = {plots.ladder: "Analysis", plots.error_by_iteration: "Analysis", plots.page: "Analysis"}
    needs |= {plots.coverage: "Coverage", plots.error_by_size: "Replication", plots.loss_matrix: "empirical_loss"}
    for plot, name in needs.items():
        with pytest.raises(InputError, match=f"jfqi.{name}"):
            plot(analysis.fit)
