"""Wherever two things with labels meet, they are matched by them."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jfqi
from jfqi.regressors import KNN, Table
from tests import oracles
from tests.instances import random_mdp

MDP = random_mdp(0, S=5, A=3, gamma=0.8, endings=True)
DATA = jfqi.sample(jax.random.key(0), MDP, 600)
WORDS = np.array(["ash", "birch", "cedar", "elm", "fir"])
MOVES = np.array(["cut", "plant", "wait"])


def frame_of(data, states=WORDS, actions=MOVES):
    columns = {"state": states[data.state], "action": actions[data.action], "reward": data.reward}
    return pl.DataFrame(columns | {"next_state": states[data.next_state], "done": data.done})


def by_label(log, table):
    return np.asarray(table)[np.ix_(*(np.argsort(labels) for labels in (log.states, log.actions)))]


def model_file(tmp_path):
    o = MDP.outcomes
    rows = jfqi.Dataset(*np.divmod(o.pair, 3), o.reward, o.next_state, o.done)
    frame_of(rows).with_columns(probability=o.probability).write_csv(tmp_path / "model.csv")
    return jfqi.read_mdp(tmp_path / "model.csv", gamma=0.8)


@settings(max_examples=8)
@given(st.permutations(WORDS.tolist()), st.permutations(MOVES.tolist()), st.integers(0, 99))
def test_the_order_of_labels_rows_and_columns_changes_nothing(states, actions, seed):
    plain = jfqi.from_frame(frame_of(DATA))
    frame = frame_of(DATA).sample(fraction=1, shuffle=True, seed=seed)
    shuffled = jfqi.from_frame(
        frame.select(np.random.default_rng(seed).permutation(frame.columns)), states=states, actions=actions
    )
    fit = jfqi.fqi(Table(), plain, 0.8, 3)
    F = np.random.default_rng(seed).normal(size=(9, 5, 3))
    F_shuffled = F[:, np.searchsorted(WORDS, states)][:, :, np.searchsorted(MOVES, actions)]
    for options in (
        {"policy": fit},
        {"policy": fit.policy},
        {"policy": fit.act},
        {"init": fit},
        {"init": fit.predict},
        {"init": fit.q},
    ):
        for one, other in ((Table(), Table()), (F, F_shuffled)):
            got = jfqi.fqi(other, shuffled, 0.8, 2, **options).q
            np.testing.assert_allclose(by_label(shuffled, got), jfqi.fqi(one, plain, 0.8, 2, **options).q)
    losses = jfqi.empirical_loss(F_shuffled, fit.q, shuffled, 0.8)
    np.testing.assert_allclose(losses, oracles.losses(F, [np.asarray(fit.q)], DATA, 0.8)[0])


def test_a_held_out_log_that_lacks_a_label():
    train = jfqi.from_frame(frame_of(DATA))
    rest = DATA.take((DATA.state != 1) & (DATA.next_state != 1))
    test = jfqi.from_frame(frame_of(rest))
    fit = jfqi.fqi(Table(), train, 0.8, 500)
    expected = jfqi.fqi(Table(), rest, 0.8, 500, policy=np.asarray(fit.policy)).values([0, 2, 3, 4])
    np.testing.assert_allclose(jfqi.fqi(Table(), test, 0.8, 500, policy=fit).values(test.states), expected)
    with pytest.raises(jfqi.InputError, match=r"policy has no state 'birch'.*states="):
        jfqi.fqi(Table(), train, 0.8, 5, policy=jfqi.fqi(Table(), test, 0.8, 5))
    with pytest.raises(jfqi.InputError, match=r"policy has shape \(5,\)"):
        jfqi.fqi(Table(), test, 0.8, 5, policy=np.asarray(fit.policy))
    strangers = jfqi.from_frame(frame_of(DATA, np.array(list("vwxyz"))))
    with pytest.raises(jfqi.InputError, match="init has none of the log's states"):
        jfqi.fqi(Table(), strangers, 0.8, 5, init=fit)
    renamed = jfqi.from_frame(frame_of(DATA, actions=np.array(list("xyz"))))
    with pytest.raises(jfqi.InputError, match="which the log or model does not hold"):
        jfqi.fqi(Table(), renamed, 0.8, 5, policy=fit)


def test_a_fit_or_a_log_beside_a_model(tmp_path):
    model = model_file(tmp_path)
    log = jfqi.from_frame(frame_of(DATA), states=WORDS[::-1], actions=MOVES[[1, 2, 0]])
    fit = jfqi.fqi(Table(), log, 0.8, 500)
    plain = jfqi.fqi(Table(), DATA, 0.8, 500)
    expected = oracles.policy_values(MDP, plain.policy)
    for policy in (
        fit,
        fit.policy,
        fit.policy.copy(),
        *pickle.loads(pickle.dumps([fit, fit.policy])),
        copy.deepcopy(fit.policy),
    ):
        np.testing.assert_allclose(jfqi.evaluate(model, policy).v, expected)
    np.testing.assert_allclose(jfqi.bellman_backup(model, fit.q), oracles.backup(MDP, plain.q))
    played = jfqi.rollout(jax.random.key(0), model, fit, 20, 5)
    np.testing.assert_array_equal(played.action, plain.policy[played.state])
    assert played.labels.states.labels == tuple(WORDS)
    F = np.random.default_rng(0).normal(size=(9, 5, 3))
    for source in (log, jfqi.count(log)):
        np.testing.assert_array_equal(
            jfqi.basins(F, source, mdp=model).successor, oracles.losses(F, F, DATA, 0.8).argmin(1)
        )


def test_whole_numbers_are_the_ids_of_a_model_without_labels():
    numbered = jfqi.from_frame(frame_of(DATA, np.arange(5).astype(str), np.arange(3)))
    expected = jfqi.evaluate(MDP, jfqi.fqi(Table(), DATA, 0.8, 500).policy).value
    assert jfqi.evaluate(MDP, jfqi.fqi(Table(), numbered, 0.8, 500)).value == expected
    listed = jfqi.from_frame(frame_of(DATA), states=WORDS, actions=MOVES)
    assert jfqi.evaluate(MDP, jfqi.fqi(Table(), listed, 0.8, 500)).value == expected
    for states in (WORDS, np.arange(1, 6)):
        with pytest.raises(jfqi.InputError, match="has no state 0"):
            jfqi.evaluate(MDP, jfqi.fqi(Table(), jfqi.from_frame(frame_of(DATA, states, np.arange(3))), 0.8, 5).policy)


def test_parts_that_were_read_separately_are_counted_by_label():
    halves = [frame_of(DATA.take(slice(start, start + 300))) for start in (0, 300)]
    parts = [jfqi.from_frame(halves[0]), jfqi.from_frame(halves[1], states=WORDS[::-1])]
    np.testing.assert_array_equal(jfqi.count(parts, (5, 3)).visits, jfqi.count(DATA).visits)


def test_a_label_is_never_taken_for_an_id():
    expected = jfqi.fqi(Table(), DATA, 0.8, 500)
    fit = jfqi.fqi(Table(), jfqi.from_frame(frame_of(DATA, np.array([1, 3, 4, 17, 20]))), 0.8, 500, keep=True)
    for ask in (fit.act, fit.predict, fit.values, fit.iterates[0]):
        with pytest.raises(jfqi.InputError, match=r"labels=.* or ids="):
            ask([3])
    assert fit.act(labels=[3, "17"]).tolist() == MOVES[expected.policy[[1, 3]]].tolist()
    np.testing.assert_array_equal(fit.act(ids=[3]), expected.policy[[3]])
    with pytest.raises(jfqi.InputError, match="no state 2"):
        fit.act(labels=[2])
    worded = jfqi.fqi(Table(), jfqi.from_frame(frame_of(DATA)), 0.8, 500)
    np.testing.assert_allclose(worded.predict(pd.Series(["elm", "ash"])), worded.predict([3, 0]))


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, dict])
def test_features_are_matched_by_name(library):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=200) for name in ("pos", "vel", "next_pos", "next_vel")}
    columns["action"] = rng.integers(2, size=200)
    columns["reward"] = columns["pos"] * columns["action"]
    log = jfqi.from_frame(columns)
    fit = jfqi.fqi(KNN(), log, 0.5, 3)
    expected = fit.act(log.state)
    np.testing.assert_array_equal(
        fit.act(library({name: columns[name] for name in ("reward", "vel", "pos")})), expected
    )
    with pytest.raises(jfqi.InputError, match="need a column 'pos'"):
        fit.act(library({"vel": columns["vel"], "position": columns["pos"]}))
    swapped = jfqi.from_frame(columns, state=["vel", "pos"])
    scores = [jfqi.fqi(KNN(), held_out, 0.5, 3, init=fit, policy=fit).values(columns) for held_out in (log, swapped)]
    np.testing.assert_allclose(*scores)


def test_features_inside_vectors_and_records():
    rng = np.random.default_rng(0)
    x, v = rng.normal(size=(2, 50))
    rest = {"action": np.arange(50) % 2, "reward": x * (np.arange(50) % 2), "done": np.ones(50, bool)}
    records = pl.DataFrame({"x": x, "v": v}).to_struct()
    for state, asked in ((records, pl.DataFrame({"v": v, "x": x}).to_struct()), (np.stack([x, v], 1),) * 2):
        log = jfqi.from_frame(pl.DataFrame({"state": state, "next_state": state, **rest}))
        fit = jfqi.fqi(KNN(), log, 0.5, 2)
        np.testing.assert_array_equal(fit.predict(pl.DataFrame({"state": asked})), fit.predict(log.state))


def test_a_layout_that_cannot_be_told_is_refused():
    P = np.random.default_rng(0).dirichlet(np.ones(2), (2, 2))
    with pytest.raises(jfqi.InputError, match="layout='ass'"):
        jfqi.MDP.from_arrays(P, np.eye(2), gamma=0.5)
    assert jfqi.MDP.from_arrays((P + P.swapaxes(0, 1)) / 2, np.eye(2), gamma=0.5).shape == (2, 2)
    assert jfqi.MDP.from_arrays(np.full((3, 2, 2), 0.5), np.ones((2, 3)), gamma=0.5).shape == (2, 3)


def test_a_given_gamma_replaces_the_models():
    halved = MDP.with_gamma(0.5)
    np.testing.assert_allclose(jfqi.fqi(Table(), MDP, 0.5, 500).q, oracles.optimal_q(halved), rtol=1e-8)
    F = np.random.default_rng(0).normal(size=(9, 5, 3))
    for source in (MDP, DATA):
        found = jfqi.basins(F, source, 0.5, mdp=MDP)
        values = [halved.start @ oracles.policy_values(halved, F[member].argmax(1)) for member in found.members]
        np.testing.assert_allclose(found.member_value, values)


def test_a_labelled_array_is_an_ordinary_array_to_numpy_and_jax():
    fit = jfqi.fqi(Table(), jfqi.from_frame(frame_of(DATA)), 0.8, 5)
    assert repr(fit.policy).startswith("array(")
    assert type(fit.q + 1) is np.ndarray and type(fit.q.max()) is np.float64
    np.testing.assert_allclose(jax.jit(lambda q: q.max(1))(fit.q), fit.q.max(1), rtol=1e-6)
    np.testing.assert_array_equal(jax.vmap(lambda row: row.argmax())(fit.q), fit.policy)


def test_pandas_tables_and_a_logs_frequencies_are_matched_to_a_model(tmp_path):
    model = model_file(tmp_path)
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 5)
    table = pd.DataFrame(shares, WORDS, MOVES).iloc[::-1, [1, 2, 0]]
    np.testing.assert_allclose(jfqi.evaluate(model, table).v, oracles.policy_values(MDP, shares))
    np.testing.assert_allclose(jfqi.bellman_backup(model, table), oracles.backup(MDP, shares))
    with pytest.raises(jfqi.InputError, match="q lacks state fir, action cut"):
        jfqi.bellman_backup(model, table[1:])
    F = np.random.default_rng(0).normal(size=(4, 5, 3))
    rho = jfqi.count(jfqi.from_frame(frame_of(DATA), states=WORDS[::-1])).rho
    expected = oracles.distances(F, F, MDP, jfqi.count(DATA).rho).min(1)
    np.testing.assert_allclose(jfqi.check_closure(F, model, rho).distance, expected)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_frames_given_to_a_dataset_name_its_features(library):
    state = library({"pos": [0.0, 1.0], "vel": [5.0, -5.0]})
    log = jfqi.Dataset(state, [0, 0], [1.0, 2.0], state[["vel", "pos"]], [True, False])
    np.testing.assert_array_equal(log.next_state, log.state)
    assert jfqi.fqi(KNN(1), log.take([0, 1]), 0, 1).values(state[["vel", "pos"]]).tolist() == [1, 2]


def test_labels_follow_results_through_lists_casts_and_traces(tmp_path):
    model = model_file(tmp_path)
    log = jfqi.from_frame(frame_of(DATA), states=WORDS[::-1], actions=MOVES[[1, 2, 0]])
    fit = jfqi.fqi(Table(), log, 0.8, 500)
    plain = jfqi.fqi(Table(), DATA, 0.8, 500)
    expected = jfqi.evaluate(MDP, plain.policy).value
    chosen = dict(zip(WORDS[::-1], fit.act(WORDS[::-1]), strict=True))
    for policy in (fit.policy.astype(int), chosen, pd.Series(chosen)):
        assert jfqi.evaluate(model, policy).value == expected
    traced = jax.jit(lambda gamma: jfqi.evaluate(model, jfqi.fqi(Table(), log, gamma, 500).policy).value)
    assert traced(0.8) == pytest.approx(expected)
    assert jax.jit(lambda fit: jfqi.evaluate(model, fit.policy).value)(fit) == pytest.approx(expected)
    np.testing.assert_allclose(jfqi.bellman_backup(model, [fit.q])[0], oracles.backup(MDP, plain.q))
    backup = jfqi.bellman_backup(model, fit.q)
    losses = oracles.losses([plain.q, oracles.backup(MDP, plain.q)], [plain.q], DATA, 0.8)
    np.testing.assert_allclose(jfqi.empirical_loss([fit.q, backup], [fit.q], log, 0.8), losses)
    np.testing.assert_allclose(jfqi.evaluate(model, jfqi.solve(jfqi.count(log).as_mdp(0.8)).policy).value, expected)
    np.testing.assert_allclose(jfqi.occupancy(model, fit.policy), jfqi.occupancy(MDP, plain.policy))


def test_a_table_refuses_a_policy_whose_actions_the_log_lacks():
    fit = jfqi.fqi(Table(), jfqi.from_frame(frame_of(DATA)), 0.8, 5)
    with pytest.raises(jfqi.InputError, match="which the log or model does not hold"):
        jfqi.fqi(Table(), jfqi.from_frame(frame_of(DATA, actions=np.array(list("xyz")))), 0.8, 5, policy=fit.policy)


def test_truth_values_match_however_they_were_written(tmp_path):
    frame = pd.DataFrame({"s": list("xxyy"), "a": [False, True] * 2, "r": [1, 0, 0, 2], "sp": list("yyxx")})
    frame.to_csv(tmp_path / "log.csv")
    fit = jfqi.fqi(Table(), jfqi.from_frame(frame, actions=[True, False]), 0.5, 99)
    scored = jfqi.fqi(Table(), jfqi.read_log(tmp_path / "log.csv"), 0.5, 99, policy=fit)
    np.testing.assert_allclose(scored.values(["x", "y"]), [8 / 3, 10 / 3])


def test_parts_keep_every_bar_and_must_list_their_labels():
    parts = [jfqi.Dataset([0], [0], [0.0], [1], allowed=allowed) for allowed in ([[1, 0], [1, 1]], None)]
    assert jfqi.count(parts, (2, 2)).allowed.tolist() == [[True, False], [True, True]]
    with pytest.raises(jfqi.InputError, match=r"has 5 states .* states=\["):
        jfqi.count([jfqi.from_frame(frame_of(DATA))], (6, 3))


def test_the_default_index_of_pandas_holds_labels_not_positions():
    rows = {"s": [1, 2, 1, 2], "a": ["l", "l", "r", "r"], "r": [0, 0, 1, 5], "sp": [3, 3, 3, 3], "done": [True] * 4}
    log = jfqi.from_frame({name: 500 * cells for name, cells in rows.items()})
    policy = {0: "l", 1: "r", 2: "l", 3: "l"}
    assert jfqi.fqi(Table(), log, 0.5, 3, policy=pd.Series([*policy.values()])).values(labels=[1, 2]).tolist() == [1, 0]
    by_series, by_dict = (
        jfqi.certify(log, 0.5, start=start, reward_range=(0, 5)) for start in (pd.Series([0.0, 1.0]), {1: 1.0})
    )
    assert by_series.lower == by_dict.lower == pytest.approx(by_dict.v_lower[0])
    assert by_dict.v_lower[0] != by_dict.v_lower[1]


def test_a_norm_matches_values_to_weights():
    one, other = (jfqi.from_frame(frame_of(DATA), states=order) for order in (WORDS, WORDS[::-1]))
    q = jfqi.fqi(Table(), one, 0.8, 5).q
    rho = jfqi.count(other).rho
    plain = np.asarray(jfqi.count(one).rho)
    assert jfqi.weighted_norm(q, rho) == pytest.approx(np.sqrt((plain * q**2).sum()))
    by_state = jfqi.weighted_norm(pd.Series(q[:, 0], WORDS), pd.Series(plain[:, 0], WORDS)[::-1], 1)
    assert by_state == pytest.approx(plain[:, 0] @ abs(q[:, 0]))


def test_a_list_of_labelled_tables_is_a_class_in_the_models_order(tmp_path):
    model = model_file(tmp_path)
    logs = [jfqi.from_frame(frame_of(DATA), states=order) for order in (model.states, WORDS[::-1])]
    classes = [[jfqi.fqi(Table(), log, 0.8, steps).q for steps in (1, 50)] for log in logs]
    key = jax.random.key(0)
    losses = [jfqi.replicate(key, model, F, 200, iterations=3, repeats=4).error for F in classes]
    np.testing.assert_allclose(*losses, atol=1e-9)
    np.testing.assert_allclose(*(jfqi.analyze(model, F, logs[0], iterations=3).value for F in classes), atol=1e-9)


def test_a_series_of_values_with_the_default_index_is_read_by_its_numbers():
    values = pd.Series([9.0, 1.0, 2.0])
    assert jfqi.weighted_norm(values, pd.Series([1.0, 0.0, 0.0], [2, 1, 7]), 1) == 2
    with pytest.raises(jfqi.InputError, match="values"):
        jfqi.weighted_norm(values, pd.Series([1.0, 0.0, 1.0], [2, 1, 7]))
    log = jfqi.from_frame({"s": [1, 2], "a": [0, 0], "r": [0, 0], "sp": [2, 3], "done": [False, True]})
    by_default, by_label = (jfqi.td0(log, 0.5, init=init, step=0.5).v for init in (values, values.iloc[[2, 1, 0]]))
    np.testing.assert_array_equal(by_default, by_label)
