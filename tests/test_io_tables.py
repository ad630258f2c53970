"""States whose columns hold categories, flags and blanks: how they are read, matched and acted on."""

import csv
import dataclasses
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jfqi
from jfqi import InputError
from jfqi.regressors import KNN
from tests.test_cli import run  # noqa: F401
from tests.test_io_logs import read  # noqa: F401

# ruff: noqa: F811

STATE = ["size", "hue", "wet"]
CELLS = {
    "size": [1.5, None, 4.0, 9.0, 2.0],
    "hue": ["red", "blue", None, "red", "dark green"],
    "wet": [True, False, True, None, True],
}
NAMES = ("size", "size is blank", "hue=blue", "hue=dark green", "hue=red", "hue is blank", "wet", "wet is blank")
FEATURES = [
    [1.5, 0, 0, 0, 1, 0, 1, 0],
    [3.0, 1, 1, 0, 0, 0, 0, 0],
    [4.0, 0, 0, 0, 0, 1, 1, 0],
    [9.0, 0, 0, 0, 1, 0, 1, 1],
    [2.0, 0, 0, 1, 0, 0, 1, 0],
]


def table(cells):
    """One step in each episode. Row k earns k, so a value tells which row a state was taken for."""
    rows = len(next(iter(cells.values())))
    return cells | {"action": ["go"] * rows, "reward": list(range(rows)), "done": [True] * rows}


def log_of(cells, **options):
    return jfqi.from_frame(table(cells), state=list(cells), **options)


@pytest.fixture(scope="module")
def policy():
    return jfqi.learn(log_of(CELLS), 0.5, regressor=KNN(1))


def test_every_source_gives_the_same_features(tmp_path):
    frame = pl.DataFrame(table(CELLS))
    frame.write_csv(tmp_path / "log.csv")
    frame.write_ndjson(tmp_path / "log.jsonl")
    pandas = pd.DataFrame(table(CELLS))
    frames = [frame, frame.cast({"hue": pl.Categorical}), pandas, pandas.astype({"hue": "category", "wet": "boolean"})]
    frames.append(frame.cast({"hue": pl.Enum(["red", "dark green", "blue", "unused"])}))
    logs = [jfqi.from_frame(frame, state=STATE) for frame in frames]
    logs += [jfqi.read_log(tmp_path / name, state=STATE) for name in ("log.csv", "log.jsonl")]
    for log in logs:
        assert (log.features, log.state.tolist()) == (NAMES, FEATURES)
    assert len({log.labels for log in logs}) == 1
    assert "categories in     'hue'\nblanks in         'size', 'hue', 'wet'" in repr(logs[0].summary)


def test_columns_of_numbers_need_no_encoding_and_float32_stays():
    assert log_of({"x": [0.5, 1], "code": [1, 2]}).labels.encoding is None
    log = log_of({"x": np.float32([0.1, 0.2, np.nan]), "hue": ["a", "(none)", "b"]})
    assert log.state.dtype == np.float32
    assert log.labels.encoding.columns[0].median == log.state[2, 0]
    assert log_of({"x": [1, 2], "hue": ["(none)", "a b"]}).features == ("x", "hue=(none)", "hue=a b")


def test_numbers_are_categories_only_if_the_user_says_so():
    log = log_of({"x": [0.5, 1, 2], "ward": [10, 2, None]}, categorical="ward")
    assert log.features == ("x", "ward=2", "ward=10", "ward is blank")
    policy = jfqi.learn(log, 0.5, regressor=KNN(1))
    assert policy.values({"x": [1, 1, 1], "ward": np.array([10, 2, np.nan])}).tolist() == [0, 1, 2]
    assert log_of({"bin": ["(0, 5]", "(5, 9]"]}, categorical="bin").features == ("bin=(0, 5]", "bin=(5, 9]")
    assert log_of({"a1": ["x", "y"], "a2": ["p", "p"]}, states_are="features").state.tolist() == [[1, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2", "2", "3,x"], r"row 3, column 'c': found '3,x'.*plain number.*categorical='c'"),
        (["?", "?", "?", "?", "1.5", "2"], "row 0, column 'c'.*plain number"),
        (["0", "1", "0", "1", "0", "1", "l", "O", "o"], "row 6, column 'c'.*plain number"),
        ([1.0, np.inf], "row 1, column 'c'.*finite"),
        ([None, None], "'c' is blank in every state"),
        (["Red", "red"], "exact_labels=True"),
        ([f"id{k}" for k in range(30)], "30 different values .* like ids"),
        ([f"town {k}" for k in range(101)] * 3, "limit of 100 categories"),
    ],
)
def test_a_column_that_is_neither_numbers_nor_categories_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        log_of({"x": list(range(len(cells))), "c": cells})


HEAD = "x,c,a,r,next_x,next_c,done,truncated / "


def test_what_follows_an_ending_is_not_learned(read):
    log = read(HEAD + "1,p,0,0,2,q,0,0 / 2,q,0,0,,END,1,0 / 3,p,0,0,,,1,0")
    assert (log.features, log.next_state[0].tolist()) == (("x", "c=p", "c=q"), [2, 0, 1])


def test_a_blank_next_state_that_closes_an_episode_is_none(read):
    log = read(HEAD + "1,p,0,0,2,q,0,0 / 2,q,0,0,,,0,1")
    assert (len(log), log.summary.unusable_rows, log.summary.columns_with_blanks) == (1, 1, ())
    steps = "episode,x,c,a,r / 1,1,p,0,0 / 1,,,0,0 / 1,2,q,0,0 / 1,NA,,,"
    assert read(steps, state=["x", "c"], episode_ends="terminal").done.tolist() == [False, False, True]
    cut = read(steps, state=["x", "c"], episode_ends="cut")
    assert cut.next_state.tolist() == [[1.5, 1, 0, 0, 1], [2, 0, 0, 1, 0]]


def test_a_blank_next_state_inside_an_episode_needs_blank_states(read):
    assert read(HEAD + "1,p,0,0,,,0,0 / ,,0,0,2,q,1,0").next_state[0].tolist() == [1, 1, 0, 1]
    assert len(read(HEAD + ",,0,0,2,q,1,0 / 1,p,0,0,,,0,0")) == 2
    for text in (HEAD + "1,p,0,0,,,0,0 / 2,q,0,0,2,q,1,0", "x,c,a,r,next_x,next_c / ,,0,0,1,p / 1,p,0,0,,"):
        with pytest.raises(InputError, match="needs a next state"):
            read(text)


def test_a_time_limit_that_done_flags_keeps_its_next_state(read):
    log = read(HEAD + "1,5,0,0,2,5,0,0 / 2,5,0,0,3,5,1,0 / 7,5,0,0,8,5,1,0", time_limit=2)
    assert (log.done.tolist(), log.next_state[:2, 0].tolist()) == ([False, False, True], [2, 3])


def test_a_policy_takes_the_users_columns_in_any_form(policy):
    cells = {"note": list("abcde")} | {name: CELLS[name] for name in reversed(STATE)}
    frame = pl.DataFrame(cells)
    forms = [cells, frame, frame.cast({"hue": pl.Categorical}), frame.cast(pl.String), frame.to_dicts()]
    forms += [pd.DataFrame(cells), pd.DataFrame(cells).convert_dtypes(), FEATURES, frame[STATE].rows()]
    for rows in forms:
        assert policy.values(rows).tolist() == [0, 1, 2, 3, 4]
    assert policy.fit.values(frame).tolist() == [0, 1, 2, 3, 4]
    for row in (frame.row(1, named=True) | {"tags": [1, 2]}, pd.DataFrame(cells).iloc[1], [None, "blue", "no"]):
        assert (policy.act(row), policy.values(row)) == ("go", 1)
    assert policy.act(frame.clear()).shape == policy.act([]).shape == (0,)


def test_blanks_inside_vectors():
    x = np.array([[1, 5], [np.nan, 6], [3, 9]])
    policy = jfqi.learn(log_of({"obs": x}), 0.5, regressor=KNN(1))
    for rows in (x, {"obs": x}, [{"obs": row} for row in x], {"obs": list(map(str, x))}):
        assert policy.values(rows).tolist() == [0, 1, 2]
    assert policy.values({"obs": [None, 6]}) == policy.values(x[1]) == 1


def test_the_commonest_category_stands_in_for_a_new_one(policy):
    row = {"size": 2, "wet": True}
    assert policy.values(row | {"hue": "pink"}) == policy.values(row | {"hue": "red"}) == 0
    assert policy.values(row | {"hue": "Blue"}, exact_labels=True) == 0
    assert policy.values(row | {"hue": "NA"}) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "column 'x': The cell is blank; the log has no blank"),
        ({"hue": np.nan}, "column 'hue': A cell is blank; the log has no blank"),
        ({"hue": "Red"}, "differs from the log's 'red'"),
        ({"hue": 1}, "not codes"),
        ({"x": "y"}, "must be a number"),
        ({"x": np.inf}, "finite"),
        ({"wet": 2}, "a flag must be"),
        ({"hue": ["red"]}, "several values"),
    ],
)
def test_a_cell_that_the_log_does_not_explain_is_refused(change, message):
    policy = jfqi.learn(log_of({"x": [1, 2], "hue": ["red", "blue"], "wet": ["y", "n"]}), 0.5, regressor=KNN(1))
    with pytest.raises(InputError, match=message):
        policy.act({"x": 1, "hue": "red", "wet": True} | change)


def test_a_second_log_is_matched_by_its_cells(policy):
    later = log_of({"wet": [False, True, True], "hue": ["blue", "amber", None], "size": [None, 100.0, 7.0]})
    expected = [FEATURES[1], [100, 0, 0, 0, 1, 0, 1, 0], [7, 0, 0, 0, 0, 1, 1, 0]]

    def matched(states):
        return later.labels.states_in(policy.labels, states, "The policy")

    assert matched(later.state).tolist() == jax.jit(matched)(later.state).tolist() == expected
    found = policy.fit.function.at(later.state, later.labels, 1, "the fit")
    np.testing.assert_array_equal(found, policy.fit.predict(expected))
    copied = dataclasses.replace(policy.labels, features=NAMES[::-1], encoding=None)
    assert copied.states_in(policy.labels, np.array(FEATURES)[:, ::-1], "The policy").tolist() == FEATURES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1, None]}, "'x': state 1 is blank"),
        ({"hue": ["red", None]}, "'hue'. A cell is blank"),
        ({"hue": ["RED", "blue"]}, "differs from the log's 'red'"),
        ({"hue": [1, 2]}, "categorical='hue'"),
        ({"x": ["a", "b"]}, "categorical='x'"),
    ],
)
def test_a_second_log_that_cannot_be_matched_is_refused(change, message):
    cells = {"x": [1, 2], "y": [3, 4], "hue": ["red", "blue"]}
    later = log_of(cells | change)
    with pytest.raises(InputError, match=message):
        later.labels.states_in(log_of(cells).labels, later.state, "The policy")


def test_the_command_writes_the_users_columns(run):
    def written():
        with open("out.csv", encoding="utf-8", newline="") as file:
            return [",".join(row) for row in csv.reader(file)]

    command = "fit in.csv --gamma 0.5 --state size,hue,wet --neighbours 1 --out out.csv"
    run(command, pl.DataFrame(table(CELLS)).write_csv())
    assert written()[0] == "size,hue,wet,action,value"
    assert written()[1:4] == ["1.5,red,True,go,0.0", ",blue,False,go,1.0", "4.0,,True,go,2.0"]
    Path("new.csv").write_text("Wet;hue;size\nno;blue;NA\nyes;pink;1,6\n")
    assert "1 row(s) of column 'hue', 'red' stands in for 'pink'" in run(command + " --score new.csv")
    assert written()[1:] == [",blue,False,go,1.0", "1.6,pink,True,go,0.0"]
    for row, message in (("maybe,red,1", "line 3, column 'wet'"), ("no,Red,1", "line 3, column 'hue'")):
        Path("new.csv").write_text(f"wet,hue,size\nno,red,1\n{row}\n")
        assert message in run(command + " --score new.csv", fails=True)
