"""`learn`'s policy: acting on labels, standing in wherever a policy goes, and its file."""

import copy
import dataclasses
import datetime
import decimal
import io
import json
import os
import pickle
import uuid
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jfqi
from jfqi import InputError

FIXTURE = Path(__file__).parent / "fixtures" / "policy-v1.jfqi"


def choice_log(cells, actions=("buy", "sell"), **options):
    """In state k, action k % 2 pays k + 1, and the other pays 0."""
    pairs = [(k, a) for k in range(len(cells)) for a in range(2)]
    columns = {"state": [cells[k] for k, _ in pairs], "action": [actions[a] for _, a in pairs]}
    columns |= {"reward": [(k + 1.0) * (a == k % 2) for k, a in pairs], "done": [True] * len(pairs)}
    return jfqi.from_frame(pl.DataFrame(columns), states_are="labels", **options)


@pytest.fixture(scope="module")
def shop():
    return jfqi.learn(choice_log(["low", "high", "mid"]), 0.9)


def reloaded(policy, folder):
    policy.save(folder / "policy.jfqi")
    return jfqi.load_policy(folder / "policy.jfqi")


@pytest.mark.parametrize(
    "rows",
    [
        ["high", "low"],
        ("high", " low "),
        np.array(["high", "low"]),
        np.array([["high"], ["low"]]),
        pd.Series(["high", "low"], dtype="category"),
        pl.Series(["high", "low"]),
        pd.DataFrame({"other": [1, 2], "state": ["high", "low"]}, index=[7, 3]),
        pl.DataFrame({"State": ["high", "low"]}),
        {"state": ["high", "low"]},
        [{"state": "high", "id": 1}, {"state": "low", "id": 2}],
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_rows_come_in_any_usual_form(shop, rows):
    assert shop.act(rows).tolist() == ["sell", "buy"]
    assert shop.values(rows).tolist() == [2, 1]


@pytest.mark.parametrize("row", ["high", np.str_("high"), {"state": "high", "id": 1}, pd.Series({"state": "high"})])
def test_one_row_gets_one_label(shop, row):
    assert (shop.act(row), shop.values(row), shop.support(row)) == ("sell", 2, 1)
    assert type(shop.act(row)) is str


def test_a_new_state_gets_the_fallback_and_no_value(shop):
    assert shop.fallback == "buy"
    assert "in any other it plays 'buy'" in repr(shop)
    assert shop.act(["new", "high", "NA"]).tolist() == ["buy", "sell", "buy"]
    assert shop.support(["new", "high"]).tolist() == [0, 1]
    assert np.isnan(shop.values("new"))
    assert shop.act("HIGH", exact_labels=True) == "buy"
    assert len(shop.act([])) == 0


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["HIGH"], "differs from the log's 'high'"),
        ([0, 1], "not ids"),
        (np.arange(2), "not ids"),
        ([("low", "high")], "cannot be a state"),
        (["low", None], "blank"),
        (pd.Series(["low", np.nan]), "blank"),
        ([""], "blank"),
        ({"price": ["low"]}, "must have the log's state column"),
        (pd.DataFrame({"State": ["low"], "STATE": ["high"]}), "could be the state column"),
    ],
)
def test_a_mistake_is_not_taken_for_a_new_state(shop, rows, message):
    with pytest.raises(InputError, match=message):
        shop.act(rows)


def test_numbers_match_by_value_and_are_never_ids():
    policy = jfqi.learn(choice_log(["05", "1", "0.10"], actions=(10, 20)), 0.9)
    assert policy.values([5, "5.0", 1.0, np.float32(0.1), "1e-1"]).tolist() == [1, 1, 2, 3, 3]
    assert policy.values(pl.Series([0.1], dtype=pl.Float32)).tolist() == [3]
    assert policy.support([0, 2]).tolist() == [0, 0]
    assert policy.act(jax.numpy.array([5, 1])).dtype.kind == "i"


def test_labels_that_the_log_tells_apart_stay_apart():
    policy = jfqi.learn(choice_log(["p", "P", "q", "07", "7"], exact_labels=True), 0.9)
    assert policy.values(["p", "P", "07", "7"]).tolist() == [1, 2, 4, 5]
    assert policy.support(["Q", "007"]).tolist() == [0, 0]


@pytest.mark.parametrize("order", [None, ["s_wet", "s_size"]])
def test_a_label_of_several_columns_is_joined_as_the_reader_joined_it(order):
    states = {"s_wet": [True, True, False, False], "s_size": [1.0, 1.0, 2.5, 2.5]}
    names = {"state_wet": "s_wet", "state_size": "s_size"} if order is None else dict(zip(order, order, strict=True))
    states = {name: states[key] for name, key in names.items()}
    frame = pl.DataFrame(states | {"action": [0, 1, 0, 1], "reward": [0, 1, 2, 0], "done": [1] * 4})
    policy = jfqi.learn(jfqi.from_frame(frame, state=order, states_are="labels"), 0.9)
    wet, size = names
    for rows in (frame, frame.to_pandas(), frame.to_dicts()):
        assert policy.values(rows).tolist() == [1, 1, 2, 2]
    assert policy.act({size: 1, wet: np.True_}) == 1


LABELS = {
    "text": ["=1+1", 'é "\n\x1b東京😀'],
    "digits": ["007", "8"],
    "whole": [-(2**62), 2**53 + 1],
    "real": [0.1 + 0.2, float("inf")],
    "tiny": [1e-7, 1e22],
    "truth": [True, False],
    "date": [datetime.date(2020, 1, 2), datetime.date(2021, 1, 2)],
    "datetime": [datetime.datetime(2020, 1, 2, 3), datetime.datetime(2020, 1, 2, 3, 0, 0, 5)],
    "time": [datetime.time(1, 2), datetime.time(3, 4)],
    "decimal": [decimal.Decimal("1.50"), decimal.Decimal("2.25")],
    "bytes": [b"\x00a", b"b"],
    "vector": [[1, 2], [2, 1]],
    "record": [{"y": 1, "x": "a"}, {"y": 2, "x": "a"}],
}


@pytest.mark.parametrize("cells", LABELS.values(), ids=LABELS)
def test_labels_of_every_type_survive_the_file_and_match_their_cells(cells, tmp_path):
    log = choice_log(cells, actions=cells)
    policy = reloaded(jfqi.learn(log, 0.9), tmp_path)
    assert repr((policy.labels.states, policy.labels.actions)) == repr((log.labels.states, log.labels.actions))
    frame = pl.DataFrame({"state": cells})
    for rows in (cells, frame, frame.to_pandas()):
        assert policy.values(rows).tolist() == [1, 2]
    assert policy.act(cells).tolist() == [log.actions[action] for action in log.action[[0, 3]]]


def test_labels_that_the_user_listed_keep_their_types(tmp_path):
    given = [
        (0, "a"),
        uuid.UUID(int=5),
        datetime.date(2020, 1, 2),
        decimal.Decimal("1.5"),
        2**100,
        np.int8(3),
        "unused",
    ]
    log = choice_log(list(map(str, given[:-1])), states=given)
    policy = reloaded(jfqi.learn(log, 0.9), tmp_path)
    assert policy.labels == log.labels
    assert policy.values(given[:-1]).tolist() == [1, 2, 3, 4, 5, 6]
    assert policy.support("unused") == 0


def test_a_log_of_ids_acts_on_ids(tmp_path):
    log = jfqi.Dataset([0, 0, 2, 2], [0, 1, 0, 1], [0, 1, 2, 0], [0] * 4, done=[1] * 4)
    policy = reloaded(jfqi.learn(log, 0.9), tmp_path)
    assert policy.act(np.array([0, 2])).tolist() == [1, 0]
    assert policy.support([0, 1, 3, -1]).tolist() == [1, 0, 0, 0]
    assert type(policy.act(0)) is int


MODEL = """state,action,next_state,probability,reward
a new one,sell,high,1,10
a new one,buy,high,1,100
high,sell,low,1,2
high,buy,low,1,0
low,buy,end,1,1
low,sell,end,1,0
low,also,end,1,7
"""


def test_it_goes_wherever_a_policy_goes(shop, tmp_path):
    (tmp_path / "model.csv").write_text(MODEL)
    model = jfqi.read_mdp(tmp_path / "model.csv", gamma=0.5, start="a new one")
    truth = 100 + 0.5 * 2 + 0.25 * 1
    assert jfqi.evaluate(model, shop).value == pytest.approx(truth)
    assert jfqi.evaluate(model, shop.act).value == pytest.approx(truth)
    assert jax.jit(lambda policy: jfqi.evaluate(model, policy).value)(shop) == pytest.approx(truth)
    run = jfqi.rollout(jax.random.key(0), model, shop, episodes=1, horizon=5)
    assert [model.actions[action] for action in run.action] == ["buy", "sell", "buy"]

    log = jfqi.rollout(jax.random.key(0), model, model.allowed / model.allowed.sum(1).clip(1)[:, None], 400, 5)
    found = jfqi.estimate(log, 0.5, shop)
    assert (found.value, found.unsupported, found.verdict) == (pytest.approx(truth), 0, "better")
    bounds = jfqi.certify(log, 0.5, shop, reward_range=(0, 100))
    assert 70 < bounds.lower <= truth <= bounds.upper
    assert model.actions[bounds.policy[model.states.index("a new one")]] == "buy"


def test_it_refuses_a_model_of_other_states(shop):
    with pytest.raises(InputError, match="knows none of the states"):
        jfqi.evaluate(jfqi.problems.chain(3), shop)


def test_the_fallback_keeps_to_the_actions_that_the_log_allows():
    log = jfqi.Dataset([0, 0], [0, 1], [1, 0], [1, 1], done=[1, 1], allowed=[[1, 1], [0, 1]])
    assert jfqi.learn(log, 0.9).act([0, 1, 2]).tolist() == [0, 1, 0]


def test_on_its_own_log_the_estimate_is_not_inflated():
    random = np.random.default_rng(0)
    columns = {"state": random.integers(40, size=2000), "action": random.integers(10, size=2000)}
    frame = pl.DataFrame(columns | {"reward": random.normal(size=2000), "done": np.ones(2000, bool)})
    log = jfqi.from_frame(frame, states_are="labels")
    policy = jfqi.learn(log, 0.9, regressor="table")
    assert jfqi.estimate(log, 0.9, policy.action).lower > 0
    same = jfqi.from_frame(frame.reverse().cast({"state": pl.String}), states_are="labels", actions=range(11, -1, -1))
    found = jfqi.estimate(same, 0.9, policy)
    assert found == policy.estimate
    assert found.lower < 0 < found.upper
    wider = jfqi.estimate(log, 0.9, policy, delta=0.01)
    assert wider.gain_upper - wider.gain == pytest.approx((found.gain_upper - found.gain) * 2.5758 / 1.96, 1e-4)
    assert "at gamma 0.9" in jfqi.estimate(log, 0.5, policy).reason
    assert not policy.was_learned_from(dataclasses.replace(log, reward=log.reward[::-1]))


def test_any_regressor_on_labels_gives_a_table_with_no_claim(tmp_path):
    class Means:
        def fit(self, states, actions, targets):
            means = np.bincount(actions, targets) / np.bincount(actions)
            return lambda states: np.tile(means, (len(states), 1))

    policy = reloaded(jfqi.learn(choice_log(["a", "b", "c"]).take(slice(5)), 0.5, regressor=Means()), tmp_path)
    assert policy.act(["a", "b", "c"]).tolist() == ["buy", "buy", "buy"]
    log = choice_log(["a", "b"]).take([0, 2, 3])
    assert jfqi.learn(log, 0.5, regressor=Means()).act(["a", "b"]).tolist() == ["buy", "sell"]
    assert (policy.method.regressor, policy.estimate.verdict) == ("Means", "not shown")
    assert "another log" in policy.estimate.reason


def test_features_give_a_policy_with_a_reason_and_no_file(tmp_path):
    x = [-2.5, -2.5, 1.5, 1.5]
    frame = pl.DataFrame({"x": x, "y": x, "action": ["buy", "sell"] * 2, "reward": [0, 1, 2, 0], "done": [1] * 4})
    policy = jfqi.learn(jfqi.from_frame(frame, state=["x", "y"]), 0.5, regressor=jfqi.regressors.KNN(1))
    for rows in (frame, frame.to_dicts(), frame["x", "y"].to_numpy()):
        assert policy.act(rows).tolist() == ["sell", "sell", "buy", "buy"]
    assert (policy.act({"y": 1, "x": 2}), policy.values([-2, -2])) == ("buy", 1)
    assert np.isnan(policy.estimate.value)
    assert "cross-fitted" in policy.estimate.reason
    with pytest.raises(InputError, match="cannot be saved"):
        policy.save(tmp_path / "policy.jfqi")
    assert os.listdir(tmp_path) == []


def test_a_file_of_version_one_still_loads():
    policy = jfqi.load_policy(FIXTURE)
    rows = {"price": ["low", "high", "high", "low"], "shop": ["é", "é", "b", "b"]}
    assert policy.act(rows).tolist() == ["buy", "sell", "sell", "sell"]
    assert policy.values(rows).tolist() == pytest.approx([1, 5, 2, np.nan], nan_ok=True)
    assert policy.support(rows).tolist() == [20, 20, 20, 0]
    assert (policy.method.gamma, policy.method.status, policy.estimate.verdict) == (0.9, "converged", "better")
    assert (policy.estimate.value, policy.estimate.behaviour) == pytest.approx((2.8, 1.6))
    log = {"state": ["é|low", "é|low", "é|high", "é|high", "b|high"], "reward": [1, 0, 0, 5, 2], "done": [1] * 5}
    log["action"] = ["buy", "sell", "buy", "sell", "sell"]
    assert policy.was_learned_from(jfqi.from_frame({name: cells * 20 for name, cells in log.items()}))


def test_saving_again_gives_the_same_bytes(shop, tmp_path):
    loaded = reloaded(shop, tmp_path)
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "policy.jfqi").read_bytes()
    assert repr(loaded) == repr(shop)
    assert np.isnan(loaded.estimate.value)
    assert pickle.loads(pickle.dumps(copy.deepcopy(shop))).act("high") == "sell"


def test_a_failed_save_keeps_the_old_file(shop, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    (tmp_path / "policy.jfqi").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="cannot write"):
        shop.save(tmp_path / "policy.jfqi")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"policy.jfqi": "old"}


def test_no_cut_and_no_changed_byte_gives_another_policy(tmp_path):
    whole = FIXTURE.read_bytes()
    sound = jfqi.load_policy(FIXTURE)
    path = tmp_path / "damaged"
    for place in range(0, len(whole), 5):
        path.write_bytes(whole[:place])
        with pytest.raises(InputError, match=r"damaged|not a saved policy"):
            jfqi.load_policy(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ (1 << place % 8)]) + whole[place + 1 :])
        try:
            policy = jfqi.load_policy(path)
        except InputError:
            continue
        assert (policy.labels, policy.estimate) == (sound.labels, sound.estimate)
        assert all(map(np.array_equal, jax.tree.leaves(policy), jax.tree.leaves(sound), strict=True))


def edited(path, arrays=None, **entries):
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(path, "w") as new:
        members = {name: old.read(name) for name in old.namelist()}
        members["policy.json"] = json.dumps(json.loads(members["policy.json"]) | entries)
        for name, array in (arrays or {}).items():
            np.save(data := io.BytesIO(), array)
            members[f"{name}.npy"] = data.getvalue()
        for name, data in members.items():
            new.writestr(name, data)
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, newer than 1. Upgrade"),
        ({"kind": "oracle"}, "newer kind of policy, 'oracle'. Upgrade"),
        ({"format": "other"}, "not a saved policy"),
        ({"fallback": 2}, "damaged"),
        ({"states": {"labels": ["one"], "given": False}}, "1 labels for 3 ids"),
        ({"arrays": {"action": np.array([0, 1, 2])}}, "out of range"),
        ({"arrays": {"value": np.array([{}, {}, {}])}}, "damaged.*Object arrays cannot be loaded"),
    ],
)
def test_a_newer_or_wrong_file_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        jfqi.load_policy(edited(tmp_path / "policy.jfqi", **change))


def test_entries_from_a_later_release_are_passed_over(tmp_path):
    path = edited(
        tmp_path / "policy.jfqi", {"extra": np.ones(2)}, note="new", estimate={"gain_lower": "inf", "odds": 3}
    )
    assert jfqi.load_policy(path).estimate.verdict == "better"


@pytest.mark.parametrize("best", [False, True])
def test_truth_values_come_back_as_truth_values(best, tmp_path):
    columns = {"state": [True, True], "action": [best, not best], "reward": [1, 0], "done": [1, 1]}
    jfqi.learn(jfqi.from_frame(columns), 0.9).save(tmp_path / "policy.jfqi")
    policy = jfqi.load_policy(tmp_path / "policy.jfqi")
    assert policy.act(True) is policy.act("true") is best
    assert policy.support(True) == 1
