"""Columns that could change the answer from aside, and names that could be matched by position."""

import ast
import json
import re
import uuid

import gymnasium
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import jfqi
from jfqi._cli import main
from tests.test_io_files import CLEAN, EXPECTED, saved
from tests.test_io_logs import moves, read, table  # noqa: F401

# ruff: noqa: F811


def advice(call, *args, **options):
    """The options that an error offers, with their values, in order."""
    with pytest.raises(jfqi.InputError) as error:
        call(*args, **options)
    found = re.findall(r" (\w+)=('[^']*'|\[[^]]*]|\{[^}]*}|True)", str(error.value))
    return [{name: ast.literal_eval(value)} for name, value in found]


def advised(call, *args, **options):
    """What the first advice leads to."""
    return call(*args, **options | advice(call, *args, **options)[0])


def values(log, gamma=0.5):
    return dict(zip(log.states, table(log, gamma).q.max(1), strict=True))


def ward(seed, stays=12):
    """Stays of 2 to 6 steps that begin at different hours, and the transitions that they make."""
    random = np.random.default_rng(seed)
    rows = []
    expected = []
    for stay in range(stays):
        states = [f"s{k}" for k in random.integers(6, size=random.integers(2, 7))]
        traits = {"sex": "FM"[random.integers(2)], "smoker": int(random.integers(2)), "site": int(random.integers(3))}
        admitted = random.integers(8)
        for t, state in enumerate(states):
            last = t == len(states) - 1
            row = {"unit": 100 + stay, "hour": int(admitted + t), "turn": t, "state": state}
            row |= {"action": "ab"[random.integers(2)], "reward": int(random.integers(9)), "done": last}
            row |= {"next_state": "out" if last else states[t + 1], **traits}
            row |= {"notes": str(random.choice(["ok", "late", "call back"])), "propensity": random.choice([0.2, 0.8])}
            rows.append(row | {"pulse": int(random.integers(60, 90))})
            expected.append((state, row["action"], row["reward"], None if last else states[t + 1]))
    return pl.DataFrame(rows), sorted(expected, key=repr)


def same_moves(log, expected):
    return sorted(((s, a, int(r), t) for s, a, r, t in moves(log)), key=repr) == expected


CORE = ["state", "action", "reward", "done"]
EXTRAS = ["sex", "smoker", "site", "notes", "propensity", "pulse"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "marks", [{}, {"unit": "episode"}, {"turn": "t"}, {"next_state": "sp"}, {"unit": "bed"}], ids=str
)
def test_harmless_columns_need_no_option(marks, seed):
    frame, expected = ward(seed)
    assert same_moves(jfqi.from_frame(frame.select(*CORE, *EXTRAS, *marks).rename(marks).with_row_index("n")), expected)


@pytest.mark.parametrize("seed", range(4))
def test_harmless_columns_need_no_option_without_flags_or_in_time_order(seed):
    frame, expected = ward(seed)
    assert same_moves(jfqi.from_frame(frame.select(*CORE[:3], "next_state", "unit", *EXTRAS)), expected)
    by_time = frame.sort("hour").select(*CORE, *EXTRAS, "hour", patient="unit")
    assert same_moves(jfqi.from_frame(by_time), expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["stay_id", "hadm_id", "bed"])
@pytest.mark.parametrize("clock", [{}, {"hour": "time"}, {"hour": "t"}, {"hour": "charted"}, {"turn": "step"}], ids=str)
def test_steps_sorted_by_time_are_not_chained_across_units(clock, name, seed):
    frame, expected = ward(seed)
    frame = frame.sample(fraction=1, shuffle=True, seed=seed).sort("hour", maintain_order=True)
    frame = frame.select(*CORE, *EXTRAS, "unit", *clock).rename(clock | {"unit": name})
    assert advice(jfqi.from_frame, frame, step="step" if "turn" in clock else None)[0] == {"episode": name}
    assert same_moves(jfqi.from_frame(frame, episode=name), expected)


@pytest.mark.parametrize(
    "text",
    [
        "rig,s,a,r,done / A,a,x,0,0 / B,c,x,0,0 / A,b,x,1,1 / B,d,x,8,1",
        "time,rig,s,a,r,done / 1,A,a,x,0,0 / 1,B,c,x,0,0 / 2,B,d,x,8,1 / 2,A,b,x,1,1",
        "machine_id,s,a,r,done / 7,a,x,0,0 / 9,c,x,0,1 / 7,b,x,1,1",
    ],
)
def test_two_interleaved_units(read, text):
    assert values(advised(read, text))["a"] == 0.5


@pytest.mark.parametrize("session", ["session", "episode"])
def test_sessions_that_each_student_numbers_from_one(read, session):
    text = f"student,{session},state,action,reward / ann,1,a,x,0 / ann,1,b,x,1 / bob,1,c,x,0 / bob,1,d,x,8"
    assert advice(read, text)[0] == {"episode": [session, "student"]}
    assert values(advised(read, text, episode_ends="terminal"))["b"] == 1


def test_a_patients_second_stay(read):
    text = "patient,stay,s,a,r,done / 1,7,a,x,0,0 / 1,7,b,x,1,0 / 1,8,c,x,0,0 / 1,8,d,x,8,1 / 2,9,b,x,1,1"
    assert values(advised(read, text))["b"] == 1


def test_a_numbered_site_is_not_a_column_of_states_but_a_second_vector_may_be(read):
    log = read("site,s,a,r,done" + "".join(f" / {k},{k},x,0,0 / {k},0,x,1,1" for k in range(5)))
    assert log.summary.unused_columns == ("site",)
    with pytest.raises(jfqi.InputError, match="'after' looks like a column of states"):
        jfqi.from_frame({"obs": np.eye(2), "after": np.ones((2, 2)), "a": [0, 0], "r": [0, 1], "done": [0, 1]})


def test_an_id_parts_transitions_whose_ends_are_endings(read):
    text = "stay,s,a,r,sp / 1,a,x,0,b / 1,b,x,1,c / 2,a,x,0,b / 2,b,x,1,c / 3,c,x,8,a"
    assert values(advised(read, text, episode_ends="terminal")) == {"a": 0.5, "b": 1, "c": 8}


def test_episode_ids_that_look_alike(read):
    text = "episode,s,a,r,done / Ana,a,x,0,0 / ana,b,x,1,1"
    assert advice(read, text) == [{"exact_labels": True}]
    assert read(text, exact_labels=True).summary.episodes == 2
    assert values(read(text.replace("ana", "Ana")))["a"] == 0.5


def test_the_time_may_take_several_columns(read):
    text = "date,time,s,a,r,done / 2024-01-02,08:00,c,x,4,1 / 2024-01-01,21:30,b,x,0,0 / 2024-01-01,9:00,a,x,0,0"
    assert values(advised(read, text)) == {"a": 1, "b": 2, "c": 4}


@pytest.mark.parametrize("times", [(3, 1, 2, 4), ("2024-03-03", "2024-03-01", "2024-03-02", "2024-03-09")])
def test_a_time_of_unusual_name_that_gives_another_order(read, times):
    text = "patient,visit,s,a,r / 1,{},c,x,0 / 1,{},a,x,0 / 1,{},b,x,0 / 1,{},d,x,8".format(*times)
    assert values(advised(read, text, episode_ends="terminal")) == {"a": 1, "b": 2, "c": 4, "d": 8}


@pytest.mark.parametrize("name", ["not_terminal", "not_done", "mask", "discount", "alive"])
@pytest.mark.parametrize("flags", [("1", "0"), ("True", "False"), ("0.99", "0.0")], ids=str)
@pytest.mark.parametrize("copies", [1, 20])
def test_flags_that_are_false_at_an_ending(read, name, flags, copies):
    text = f"state,action,reward,next_state,{name}" + " / a,x,1,b,{} / b,x,1,a,{}".format(*flags) * copies
    assert {"continues": name} in advice(read, text)
    assert values(read(text, continues=name)) == {"a": 1.5, "b": 1}
    assert values(read(text, ignore=name)) == pytest.approx({"a": 2, "b": 2})


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("inverted", [False, True])
def test_the_likelier_meaning_of_flags_is_offered_first(shuffle, inverted):
    frame, expected = ward(0)
    frame = frame.with_columns(pl.col("next_state").replace("out", "s0"), flag=pl.col("done") ^ inverted)
    frame = frame.select(*CORE[:3], "next_state", "flag").sample(fraction=1, shuffle=shuffle, seed=0)
    assert same_moves(advised(jfqi.from_frame, frame), expected)


def test_endings_in_words_and_in_a_model(read, tmp_path):
    assert advice(read, "s,a,r,sp,status / a,x,1,b,on / b,x,1,a,over")[0] == {"done": {"status": ["over"]}}
    path = saved(tmp_path / "model.csv", "s,a,sp,p,r,alive\na,x,b,1,1,1\nb,x,a,1,1,0\n")
    assert {"continues": "alive"} in advice(jfqi.read_mdp, path, gamma=0.5)
    assert jfqi.solve(jfqi.read_mdp(path, gamma=0.5, continues="alive")).v.tolist() == [1.5, 1]


def test_a_time_limit_of_unusual_name(read):
    text = "s,a,r,done,bell / a,x,1,0,0 / b,x,2,0,1 / c,x,3,0,0 / d,x,4,1,0"
    assert moves(advised(read, text)) == [("a", "x", 1, "b"), ("c", "x", 3, "d"), ("d", "x", 4, None)]


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
def test_the_header_that_savetxt_writes(tmp_path, delimiter):
    header = delimiter.join(["obs0", "obs1", "action", "reward", "done"])
    np.savetxt(tmp_path / "log.txt", [[0.5, 2, 0, 1, 0], [1.5, 3, 1, 1, 1]], header=header, delimiter=delimiter)
    log = jfqi.read_log(tmp_path / "log.txt")
    assert (log.features, log.state.tolist()) == (("obs0", "obs1"), [[0.5, 2], [1.5, 3]])


@pytest.mark.parametrize("header", ["obs0,speed,obs2", "obs0,obs1,speed", "speed,obs1,obs2"])
def test_a_measurement_among_the_features(read, header):
    log = advised(read, f"{header},a,r,done / 2.5,2.5,2.5,x,0,0 / 1.5,1.5,1.5,x,1,1")
    assert sorted(log.features) == sorted(header.split(","))


@pytest.mark.parametrize("later", ["next_fuel", "left"])
def test_a_column_with_a_twin_that_holds_its_next_value(read, later):
    text = f"s,fuel,a,r,sp,{later},done / 1,9,x,0,2,7,0 / 2,7,x,0,1,8,0 / 1,8,x,0,2,3,0 / 2,3,x,1,1,0,1"
    state, following, _ = advice(read, text)
    log = read(text, **state, **following)
    assert (log.state[1].tolist(), log.next_state[1].tolist()) == ([2, 7], [1, 8])


def test_advice_on_a_pair_of_probability_zero_keeps_its_reward(tmp_path):
    text = "s,a,sp,p,r\na,go,goal,1,-1\ngoal,exit,goal,0,10\n"
    with pytest.raises(jfqi.InputError, match="pays its reward and ends the episode, give it probability 1 and a term"):
        jfqi.read_mdp(saved(tmp_path / "model.csv", text), gamma=0.9)
    mended = saved(tmp_path / "model.csv", text.replace("goal,0,10", "end,1,10"))
    assert jfqi.solve(jfqi.read_mdp(mended, gamma=0.9, start="a")).value == pytest.approx(8)


def test_rows_with_probabilities_or_counts_are_not_one_transition_each(read):
    with pytest.raises(jfqi.InputError, match=r"'p' sums to 1.*read_mdp"):
        read("s,a,sp,p,r / x,go,won,0.9,1 / x,go,lost,0.1,0")
    with pytest.raises(jfqi.InputError, match="'count' may say how often"):
        read("s,a,sp,count,r / x,go,won,9,1 / x,go,lost,1,0")
    assert values(read("s,a,sp,p,r / x,go,won,0.5,1 / x,go,lost,0.5,0"))["x"] == 0.5


def test_the_label_na(read):
    text = "s,a,r,sp,done / 1,x,1,NA,0 / NA,x,2,1,1"
    expected = [("1", "x", 1, "NA"), ("NA", "x", 2, None)]
    assert moves(advised(read, text)) == moves(read(text, states=["1", "NA"])) == expected


def test_fields_are_matched_by_name(tmp_path):
    row = {"state": {"x": 1.5, "v": 10.5}, "action": 0, "reward": 1, "next_state": {"v": 20.5, "x": 2.5}}
    assert jfqi.read_log(saved(tmp_path / "log.jsonl", json.dumps(row))).next_state.tolist() == [[2.5, 20.5]]
    for other in {"p": 2.5, "q": 20.5}, [2.5, 20.5]:
        with pytest.raises(jfqi.InputError, match=r"entries 'state\.x', 'state\.v', but"):
            jfqi.read_log(saved(tmp_path / "log.jsonl", json.dumps(row | {"next_state": other})))


@settings(max_examples=25, derandomize=True)
@given(seed=st.integers(0, 99), random=st.randoms(), as_steps=st.booleans(), as_struct=st.booleans())
def test_permuting_rows_columns_fields_or_labels_changes_nothing(seed, random, as_steps, as_struct):
    def shuffled(items):
        return random.sample(items, len(items))

    def fitted(permute):
        names = dict(zip("abcdef", permute(list("uvwxyz")), strict=True))
        rows = []
        for row in ward(seed, 4)[0].to_dicts():
            cells = {"episode": row["unit"], "step": row["turn"]} | {name: row[name] for name in CORE[1:]}
            for side in ["state"] if as_steps else ["state", "next_state"]:
                fields = {"p": names["abcdef"[int(row[side].replace("out", "s0")[1])]], "q": row["sex"]}
                fields = dict(permute(list(fields.items())))
                cells |= {side: fields} if as_struct else {f"{side}_{name}": cell for name, cell in fields.items()}
            rows.append(cells)
        rows = permute(rows)
        columns = sorted(permute(list(rows[0])), key=lambda name: name == "action")
        log = jfqi.from_frame({name: [row[name] for row in rows] for name in columns}, states_are="labels")
        back = str.maketrans({new: old for old, new in names.items()})
        return sorted(((s.translate(back), a, r, t and t.translate(back)) for s, a, r, t in moves(log)), key=repr)

    assert fitted(shuffled) == fitted(list)


def test_gymnasium_tables_that_are_untrue_are_refused():
    wrappers = gymnasium.wrappers
    lake = gymnasium.make("FrozenLake-v1")
    expected = jfqi.solve(jfqi.MDP.from_gymnasium(lake.unwrapped, gamma=0.9)).value
    watched = wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(lake, 5))
    assert jfqi.solve(jfqi.MDP.from_gymnasium(watched, gamma=0.9)).value == expected

    class Costly(type(lake.unwrapped)):
        def step(self, action):
            state, reward, *rest = super().step(action)
            return state, reward - 1, *rest

    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    for env, reason in [
        (wrappers.TimeLimit(wrappers.TransformReward(lake, lambda r: r - 1), 9), "TransformReward"),
        (wrappers.TransformAction(lake, lambda a: 3 - a, lake.action_space), "TransformAction"),
        (wrappers.FlattenObservation(lake), "FlattenObservation"),
        (Costly(), "Costly"),
        (gymnasium.make(taxi, fickle_passenger=True), "fickle_passenger"),
    ]:
        with pytest.raises(jfqi.InputError, match=reason):
            jfqi.MDP.from_gymnasium(env, gamma=0.9)


DAYS = pd.to_datetime(["2024-03-02", "2024-01-09", "2024-02-01"])


@pytest.mark.parametrize(
    "column",
    [
        DAYS.astype("datetime64[s]"),
        DAYS.tz_localize("Europe/Oslo"),
        DAYS.to_period("M"),
        (DAYS - DAYS[1]).astype("timedelta64[s]"),
        pd.Categorical([3, 1, 2]),
        pd.array([3, 1, 2], "Int64"),
        DAYS.date,
    ],
    ids=lambda column: str(column.dtype),
)
def test_pandas_times_order_the_steps(column):
    frame = pd.DataFrame({"when": column, "s": list("cab"), "a": "x", "r": [4, 0, 0], "done": [1, 0, 0]})
    assert values(jfqi.from_frame(frame, step="when")) == {"a": 1, "b": 2, "c": 4}


def test_pandas_intervals_and_uuids_are_labels():
    bins = pd.cut([1, 7, 1], [0, 5, 10])
    frame = pd.DataFrame(
        {"patient": [uuid.UUID(int=k) for k in (1, 1, 2)], "s": bins, "a": "x", "r": 1, "done": [0, 1, 1]}
    )
    log = jfqi.from_frame(frame.assign(seen=DAYS.to_period("Y"), wave=1j, tag=[object(), None, {1}]))
    assert moves(log) == [("(0, 5]", "x", 1, "(5, 10]"), ("(5, 10]", "x", 1, None), ("(0, 5]", "x", 1, None)]


FOREST = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
PAYS = np.array([[0, 0], [0, 1], [4, 2]])
SPARSE = [scipy.sparse.csr_matrix(matrix) for matrix in FOREST]


def assert_forest(mdp):
    np.testing.assert_allclose(jfqi.solve(mdp).v, [26.244, 29.484, 33.484])


def test_a_list_of_sparse_matrices():
    by_outcome = np.broadcast_to(PAYS.T[..., None], FOREST.shape)
    for R in PAYS, by_outcome, list(map(scipy.sparse.coo_array, by_outcome)):
        assert_forest(jfqi.MDP.from_arrays(SPARSE, R, gamma=0.9))
    large = jfqi.MDP.from_arrays([scipy.sparse.eye_array(100_000)] * 2, np.ones((100_000, 2)), gamma=0.5)
    assert np.array_equal(large.outcomes.next_state, np.arange(200_000) // 2)


def test_models_in_matlab_files_and_in_arrays_of_other_names(tmp_path):
    for P in FOREST.transpose(1, 2, 0), np.array(SPARSE, object):
        scipy.io.savemat(tmp_path / "forest.mat", {"P": P, "R": PAYS})
        assert_forest(jfqi.read_mdp(tmp_path / "forest.mat", gamma=0.9))
    np.savez(tmp_path / "forest.npz", law=FOREST, pay=PAYS)
    assert_forest(jfqi.read_mdp(tmp_path / "forest.npz", gamma=0.9, probability="law", reward="pay"))


def test_more_formats_give_the_same_log(tmp_path):
    frame = pl.read_csv(CLEAN.encode())
    frame.write_excel(tmp_path / "log.xlsx")
    frame.write_ndjson(tmp_path / "log.json")
    scipy.io.savemat(tmp_path / "log.mat", frame.to_dict(as_series=False))
    saved(tmp_path / "log.txt", CLEAN.replace(",", "   ").replace("New York", '"New York"'))
    for suffix in "xlsx", "json", "mat", "txt":
        assert moves(jfqi.read_log(tmp_path / f"log.{suffix}")) == EXPECTED
    with pytest.raises(jfqi.InputError, match=r"line 2.*short of a value"):
        jfqi.read_log(saved(tmp_path / "log.txt", "s a r x\n0  1 2\n"))


def test_a_folder_of_parquet_parts_is_read_in_order(tmp_path):
    (tmp_path / "episode=7").mkdir()
    saved(tmp_path / "_SUCCESS", "")
    for k in range(12):
        part = pl.DataFrame({"s": [k], "a": 0, "r": 1, "done": k == 11})
        part.write_parquet(tmp_path / "episode=7" / f"part.{k}.parquet")
    log = jfqi.read_log(tmp_path)
    assert (log.state.tolist(), dict(log.summary.columns)["episode"]) == (list(range(12)), ("episode",))


@pytest.mark.parametrize(
    "dates",
    [
        ("1 Apr 2024", "1 Mar 2024"),
        ('"April 1, 2024"', '"March 9, 2024"'),
        ("01/04/2024", "13/03/2024"),
        ("3/13/2024 1:00 PM", "3/13/2024 9:00 AM"),
        ("01.04.2024 08:00", "13.03.2024 09:00"),
    ],
)
def test_dates_are_read_where_the_column_is_unambiguous(read, dates):
    text = "date,s,a,r,done / {},b,x,2,1 / {},a,x,0,0"
    assert values(read(text.format(*dates))) == {"a": 1, "b": 2}
    with pytest.raises(jfqi.InputError, match=r"line 2.*the day may come first, or the month"):
        read(text.format("01/04/2024", "02/03/2024"))


@pytest.mark.parametrize(
    ("command", "text", "expected"),
    [
        ("fit --gamma 1 --iterations 3", "s,a,r,sp\nx,keep,1,x\nx,sell,4,end", ("x", "keep", 6)),
        ("fit --gamma 0.99", "s,a,sp,r\nhome,a,end,1\nhome,b,end,1.5\ntrap,a,trap,-1e12", ("home", "b", 1.5)),
        ("solve --gamma 0.99", "s,a,sp,p,r\nhome,a,end,1,1\nhome,b,end,1,1.5\ntrap,a,trap,1,-1e12", ("home", "b", 1.5)),
        ("fit --gamma 0.5 --continues alive", "s,a,r,sp,alive\na,x,1,b,1\nb,x,1,a,0", ("a", "x", 1.5)),
    ],
)
def test_the_command_line_gives_the_right_value(tmp_path, capsys, command, text, expected):
    assert main([*command.split(), str(saved(tmp_path / "in.csv", text)), "--json"]) == 0
    assert tuple(json.loads(capsys.readouterr().out)["policy"][0].values()) == expected


def test_the_command_line_advises_in_flags_and_leaves_the_users_text_alone(tmp_path, capsys):
    path = saved(tmp_path / "in.csv", "my id,session,s,a,r\nA,1,a,x,0\nA,1,b,x,1\nB,1,c,x,0\nB,1,d,x,8\n")
    assert main(["fit", str(path), "--gamma", "0.5"]) == 1
    assert re.search("say --episode 'session,my id';.* say --ignore 'my id'.", capsys.readouterr().err)
    assert main(["fit", str(saved(path, "s,a,r,sp\n0,0,a done=1 state 0,0\n")), "--gamma", "0.5"]) == 1
    assert "found 'a done=1 state 0'" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"jfqi {jfqi.__version__}\n"
