"""Columns that mark endings, times, tallies or padding under any name, and the harmless ones that resemble them."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.io

import jfqi
from jfqi._cli import main
from tests.test_faults_io import advice, advised, values
from tests.test_io_files import saved
from tests.test_io_logs import moves, read  # noqa: F401

# ruff: noqa: F811

STEP = ["state", "action", "reward"]


def episodes(count=200):
    random = np.random.default_rng(0)
    rows = []
    for episode in range(count):
        states = [f"s{k}" for k in random.integers(6, size=random.geometric(0.2) + 1)]
        for t in range(len(states) - 1):
            row = {"episode": episode, "t": t, "state": states[t], "action": "ab"[random.integers(2)]}
            row |= {"reward": int(random.integers(4)), "next_state": states[t + 1], "done": t == len(states) - 2}
            rows.append(row | {"coin": bool(random.integers(2))})
    return pd.DataFrame(rows)


LOG = episodes()


def assert_reads_as(log, frame):
    expected = [(r.state, r.action, r.reward, None if r.done else r.next_state) for r in frame.itertuples()]
    assert sorted(((s, a, int(r), t) for s, a, r, t in moves(log)), key=repr) == sorted(expected, key=repr)


ENDINGS = {
    "two words": np.where(LOG.done, "zu", "auf"),
    "a mark": np.where(LOG.done, "x", ""),
    "three words": np.where(LOG.done, np.where(LOG.coin, "tot", "heim"), "weiter"),
    "step types": np.where(LOG.done, 2, LOG.t > 0),
    "discounts": np.where(LOG.done, 0, np.where(LOG.coin, 0.9, 0.81)),
}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (kind, layout)
        for kind in ENDINGS
        for layout in (["next_state"], ["next_state", "episode"], ["episode"], [])
        if layout or kind != "discounts"
    ],
    ids=str,
)
def test_endings_of_any_values(kind, layout):
    assert_reads_as(advised(jfqi.from_frame, LOG[STEP + layout].assign(z=ENDINGS[kind])), LOG)


@pytest.mark.parametrize(
    "text",
    [
        "s,a,r,sp,status / a,x,1,b,open / b,x,1,a,closed",
        "s,a,r,sp,end / a,x,1,b, / b,x,1,a,x",
        "s,a,r,sp,done,died / a,x,1,b,0,0 / b,x,1,a,0,1 / a,y,1,b,1,0",
    ],
)
def test_endings_in_a_few_rows(read, text):
    assert values(advised(read, text)) == {"a": 1.5, "b": 1}


def test_values_are_compared_as_numbers_and_must_occur(read):
    text = "s,a,r,sp,kind / a,x,1,b,1.0 / b,x,1,a,2.0"
    assert values(read(text, done={"kind": 2})) == {"a": 1.5, "b": 1}
    with pytest.raises(jfqi.InputError, match=r"done names '3' in column 'kind', which holds only '1\.0', '2\.0'"):
        read(text, done={"kind": [2, 3]})


@pytest.mark.parametrize("shuffle", [False, True])
def test_two_flags_of_endings(shuffle):
    frame = LOG[[*STEP, "next_state"]].assign(p=LOG.done & LOG.coin, q=LOG.done & ~LOG.coin)
    frame = frame.sample(frac=1, random_state=0) if shuffle else frame
    assert advice(jfqi.from_frame, frame, done="p")[0] == {"done": ["p", "q"]}
    assert_reads_as(jfqi.from_frame(frame, done=["p", "q"]), LOG)


def test_a_second_flag_that_ends_an_episode_of_one_step(read):
    text = "s,a,r,sp,died,discharged / a,x,1,b,0,0 / b,x,-1,a,1,0 / b,y,1,b,0,1"
    assert values(advised(read, text, done="died")) == {"a": 1.5, "b": 1}


def test_the_command_line_takes_the_values_that_it_advises(tmp_path, capsys):
    path = saved(tmp_path / "in.csv", 's,a,r,sp,done,outcome\na,x,1,b,0,on\nb,x,1,a,0,"won, just"\nc,x,0,a,1,on\n')
    command = ["fit", str(path), "--gamma", "0.5", "--json"]
    assert main(command) == 1
    assert """say --done done --done 'outcome="won, just"';""" in capsys.readouterr().err
    assert main([*command, "--done", "done", "--done", 'outcome="won, just"']) == 0
    assert tuple(json.loads(capsys.readouterr().out)["policy"][0].values()) == ("a", "x", 1.5)


def test_cuts_at_any_length_part_steps(read):
    cut = LOG.done & LOG.coin
    assert_reads_as(advised(jfqi.from_frame, LOG[STEP].assign(done=LOG.done & ~cut, z=cut)), LOG[~cut])
    with pytest.raises(jfqi.InputError, match="'censored' between rows that would be chained"):
        read("s,a,r,done,z / a,x,0,0,in / b,x,1,0,censored / c,x,0,0,in / d,x,8,1,died")


@pytest.mark.parametrize("times", [LOG.t / 2, "week " + LOG.t.astype(str), LOG.t**2], ids=["half", "text", "uneven"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_times_out_of_order_with_no_flags(times, shuffle):
    frame = LOG[["episode", *STEP]].assign(z=times)
    frame = frame.sample(frac=1, random_state=0) if shuffle else frame[::-1]
    assert_reads_as(advised(jfqi.from_frame, frame, episode_ends="terminal"), LOG)


SWAPPED = pd.DataFrame({"patient": 1, "s": list("bac"), "a": "x", "r": [0, 0, 4], "done": [0, 0, 1]})
RANKS = np.array([2, 1, 3])
PHASES = pd.Categorical(["mid", "pre", "post"], ["pre", "mid", "post"], ordered=True)
IN_ORDER = {"a": 1, "b": 2, "c": 4}


@pytest.mark.parametrize("times", [RANKS, pd.to_timedelta(RANKS, "h"), ["Feb", "Jan", "Mar"], PHASES], ids=range(4))
def test_three_steps_out_of_order(times):
    assert values(advised(jfqi.from_frame, SWAPPED.assign(visit=times))) == IN_ORDER


def test_two_steps_out_of_order(read):
    assert values(advised(read, "patient,z,s,a,r,done / 1,week 2,b,x,2,1 / 1,week 1,a,x,0,0")) == {"a": 1, "b": 2}


def test_times_in_an_index_in_categories_and_in_folders(tmp_path):
    assert values(advised(jfqi.from_frame, SWAPPED.set_index(pd.to_datetime(RANKS, unit="D")))) == IN_ORDER
    assert values(jfqi.from_frame(SWAPPED.assign(time=PHASES))) == IN_ORDER
    frame = pl.DataFrame(SWAPPED.to_dict("list") | {"month": ["Feb", "Jan", "Mar"]})
    frame.write_parquet(tmp_path / "parts", partition_by="month")
    assert values(advised(jfqi.read_log, tmp_path / "parts")) == IN_ORDER


@pytest.mark.parametrize("name", ["n", "weight", "percent"])
def test_a_tally_of_any_name(read, name):
    with pytest.raises(jfqi.InputError, match="how often each row was seen"):
        read(f"s,a,r,sp,{name} / a,x,1,end,90 / a,x,0,end,10")
    tally = LOG.groupby([*STEP, "next_state", "done"]).size().reset_index(name=name)
    with pytest.raises(jfqi.InputError, match="how often each row was seen"):
        jfqi.from_frame(tally.sample(frac=1, random_state=0))
    assert_reads_as(jfqi.from_frame(LOG[[*STEP, "next_state", "done"]].assign(**{name: LOG.t + 50})[::-1]), LOG)


@pytest.mark.parametrize(
    "text",
    [
        "s,a,r,sp,done,valid / 1,1,1,0,0,1 / 0,0,5,2,1,1 / 0,0,0,0,0,0 / 0,0,0,0,0,0",
        "episode,s,a,r,done,pad / 1,a,x,1,0,0 / 1,b,x,1,1,0 / 1,a,x,0,0,1 / 2,a,x,1,0,0 / 2,b,x,1,0,0 / 2,c,x,1,1,0",
    ],
)
def test_padding(read, text):
    with pytest.raises(jfqi.InputError, match="padding, leave those rows out"):
        read(text)


def test_a_next_state_of_any_name(read):
    assert values(advised(read, "s,a,r,result / a,x,0,b / a,y,1,c / b,x,5,c"))["a"] == 2.5
    text = "patient,s,a,r,after / 1,a,x,0,b / 1,b,x,1,c / 2,a,y,0,c"
    assert moves(advised(read, text, episode_ends="cut")) == [
        ("a", "x", 0, "b"),
        ("b", "x", 1, "c"),
        ("a", "y", 0, "c"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "patient,s,a,r,done,ward / 1,a,x,0,0,ED / 1,b,x,1,0,ICU / 1,c,x,8,1,ICU",
        "patient,s,a,r,done,day / 1,a,x,0,0,1 / 1,b,x,1,0,1 / 1,c,x,0,0,2 / 1,d,x,8,1,2",
        "patient,s,a,r,done,month / 1,a,x,0,0,Nov / 1,b,x,1,0,Dec / 1,c,x,8,1,Jan",
        "patient,s,a,r,done,left / 1,a,x,0,0,2 / 1,b,x,1,0,1 / 1,c,x,8,1,0",
        "s,a,r,sp,sex / sick,drug,1,well,F / well,wait,1,sick,F / sick,wait,0,sick,M",
        "s,a,r,sp,greedy / a,x,1,b,1 / b,x,1,a,0 / a,y,0,a,1",
    ],
)
def test_harmless_columns_in_a_few_rows(read, text):
    without = " / ".join(row.rpartition(",")[0] for row in text.split(" / "))
    assert moves(read(text)) == moves(read(without))


def test_weekdays_do_not_part_flagged_steps():
    days = np.array(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"])[np.arange(len(LOG)) // 20 % 7]
    assert_reads_as(jfqi.from_frame(LOG[[*STEP, "done"]].assign(z=days, coin=LOG.coin)), LOG)


def test_mixed_objects_and_fractional_intervals():
    log = jfqi.from_frame(SWAPPED.assign(s=pd.cut([1, 5, 9], 3), info=[{}, [1], "a"]))
    assert (log.states[0], log.summary.unused_columns) == ("(0.992, 3.667]", ("info",))


def test_a_matlab_log_in_one_struct(tmp_path):
    scipy.io.savemat(tmp_path / "log.mat", {"data": {"s": [1, 2], "a": [1, 1], "r": [0, 4], "done": [0, 1]}})
    assert values(jfqi.read_log(tmp_path / "log.mat")) == {1: 2, 2: 4}


def test_barred_rows_of_a_model(tmp_path):
    path = saved(tmp_path / "m.csv", "s,a,sp,p,r,allowed\na,x,a,1,1,1\na,y,a,1,9,0\nb,x,a,1,0,1\nb,y,a,1,0,1\n")
    assert jfqi.solve(advised(jfqi.read_mdp, path, gamma=0.5)).v.tolist() == pytest.approx([2, 1])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"absorbing": [0, 0, 1]}, [3, 2, 0]), ({"action_mask": [[1, 0], [1, 0], [1, 0]]}, [2, 2, 2])],
)
def test_flags_among_a_models_arrays(tmp_path, flags, expected):
    onward = np.eye(3)[[1, 2, 2]]
    np.savez(tmp_path / "m.npz", P=np.stack([onward, onward], 1), R=[[1, 2]] * 3, **flags)
    assert jfqi.solve(advised(jfqi.read_mdp, tmp_path / "m.npz", gamma=0.5)).v.tolist() == pytest.approx(expected)
    assert jfqi.solve(jfqi.read_mdp(tmp_path / "m.npz", gamma=0.5, ignore=list(flags))).value == pytest.approx(4)


def test_old_gyms_time_limit_is_a_cut_although_done_is_set():
    row = {"state": ["a"], "action": ["x"], "reward": [1], "next_state": ["a"]}
    assert not jfqi.from_frame(row | {"done": [True], "TimeLimit.truncated": [True]}).done[0]
    assert jfqi.from_frame(row | {"terminated": [True], "TimeLimit.truncated": [True]}).done[0]
