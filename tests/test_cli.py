"""`jfqi solve` and `jfqi fit`, as a user runs them."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jfqi
from jfqi._cli import main

MODEL = "state,action,next_state,probability,reward\nlow,wait,high,1,0\nlow,sell,out,1,1\nhigh,sell,out,1,5\n"
LOG = "state,action,reward,next_state\nlow,wait,0,high\nhigh,sell,5,out\nlow,sell,1,out\n"
POLICY = "state,action,value\nhigh,sell,5.0\nlow,wait,2.5\n"
FEATURES = "x,y,action,reward,next_x,next_y,done\n" + "".join(
    f"{x},7,{action},{sign * x},0,0,1\n" for x in (-2, -1, 1, 2) for action, sign in (("buy", 1), ("sell", -1))
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, text=None, fails=False):
        """What the command prints, given `text` as in.csv. A failure must be one line and nothing else."""
        if text is not None:
            Path("in.csv").write_text(text, encoding="utf-8")
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        out, error = capsys.readouterr()
        assert bool(status) == fails, error
        assert (out, error.count("\n")) == ("", 1) if fails else not error
        return error if fails else out

    return run


def written():
    with open("out.csv", encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


@pytest.mark.parametrize(("command", "text"), [("solve", MODEL), ("fit", LOG)])
def test_the_policy_comes_back_in_the_users_labels(run, command, text):
    assert "2 row(s) written to out.csv" in run(f"{command} in.csv --gamma 0.5 --out out.csv", text)
    assert Path("out.csv").read_text() == POLICY
    assert "low    wait    2.5" in run(f"{command} in.csv --gamma 0.5")
    found = json.loads(run(f"{command} in.csv --gamma 0.5 --json"))
    assert (found["states"], found["policy"][1]) == (3, {"state": "low", "action": "wait", "value": 2.5})


def test_fit_says_what_it_read(run):
    out = run("fit in.csv --gamma 0.5", LOG)
    assert "untried pairs     1\n" in out
    assert "1 state(s) never acted in count as endings" in out
    out = run("fit in.csv --gamma 0.5", "s,a,r,done,timeout,note\n0,0,1,0,0,\n1,0,1,0,1,\n2,0,1,1,0,\n")
    assert "1 cut off with no next state (line 3)" in out
    assert "unused columns    'note'" in out


def test_fit_gives_the_fixed_point_of_the_table(run):
    random = np.random.default_rng(0)
    columns = [random.integers(size, size=60) for size in (20, 3, 7, 23)] + [random.random(60) < 0.1]
    run(
        "fit in.csv --gamma 0.9 --out out.csv --regressor table",
        "s,a,r,sp,done\n" + "".join(f"{s},{a},{r - 3},{t},{done}\n" for s, a, r, t, done in zip(*columns, strict=True)),
    )
    log = jfqi.read_log("in.csv")
    assert log.summary.dead_ends > 0
    q = jfqi.fqi(jfqi.regressors.Table(), log, 0.9, 1000).q
    assert len(written()) == len(set(columns[0]))
    for state, action, value in written():
        row = q[log.states.index(state)]
        assert [row.max(), row[log.actions.index(action)]] == pytest.approx([float(value)] * 2)


def test_a_set_number_of_iterations(run):
    out = run("fit in.csv --gamma 0.5 --iterations 2 --out out.csv", "s,a,r,sp\n0,0,1,0\n")
    assert "stopped short of convergence" in out
    assert written() == [["0", "0", "1.5"]]


def test_at_gamma_one_the_policy_ends_its_episodes(run):
    run("fit in.csv --gamma 1 --out out.csv", "s,a,r,sp\nx,idle,0,x\nx,win,1,end\n")
    assert written() == [["x", "win", "1.0"]]


@pytest.mark.parametrize("method", ["--regressor kernel", "--neighbours 1"])
def test_features_score_a_second_file(run, method):
    Path("new.csv").write_text("note;Y;X\na;7;1,9\nb;7;-2,1\n")
    run(f"fit in.csv --gamma 0.5 --score new.csv --out out.csv {method}", FEATURES)
    assert [row[:3] for row in written()] == [["1.9", "7.0", "buy"], ["-2.1", "7.0", "sell"]]
    regressor = jfqi.regressors.KNN(1) if "neighbours" in method else jfqi.regressors.Kernel()
    expected = jfqi.fqi(regressor, jfqi.read_log("in.csv"), 0.5, 5).predict([[1.9, 7], [-2.1, 7]]).max(1)
    assert [float(row[3]) for row in written()] == pytest.approx(expected)


def test_vector_features_are_scored_from_the_same_kind_of_file(run):
    np.savez("in.npz", obs=[[0, 0.5], [1, 0.5]], actions=[3, 3], rewards=[1, 2], terminals=[1, 1])
    np.savez("new.npz", obs=[[0.9, 0.5]])
    run("fit in.npz --gamma 0.5 --neighbours 1 --score new.npz --out out.csv")
    assert written() == [["0.9", "0.5", "3", "2.0"]]


def test_printed_bounds_hold_the_true_value_and_are_rounded_outwards(run):
    text = "s,a,r,sp,done\n" + "x,good,1,x,1\nx,bad,0,x,1\n" * 2000
    command = "fit in.csv --gamma 0.1 --reward-range 0 1"
    found = json.loads(run(command + " --json", text))["certificate"]
    assert 0.9 < found["lower"] <= 1 <= found["upper"]
    assert found["beats_behaviour"]
    lower, _, upper = run(command).split("true value")[1].split()[:3]
    assert found["lower"] - 1e-5 < float(lower) <= found["lower"]
    assert found["upper"] <= float(upper) < found["upper"] + 1e-5


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("fit in.csv", LOG, "--gamma"),
        ("fit in.csv --gamma 2", LOG, "[0, 1]"),
        ("fit absent.csv --gamma 0.5", LOG, "no such file"),
        ("fit in.csv --gamma 0.5", "episode,s,a,r\n1,0,0,1\n", "--episode-ends terminal or --episode-ends cut"),
        ("fit in.csv --gamma 0.5", LOG.replace("reward", "profit"), "--reward NAME"),
        ("fit in.csv --gamma 0.5", LOG.replace("5", '"\x1b[2J\n"'), "line 3, column 'reward'"),
        ("fit in.csv --gamma 1", "s,a,r,sp\nrich,0,1,rich\n", "at gamma 1: from state rich"),
        ("solve in.csv --gamma 1", "s,a,sp,p,r\nrich,0,rich,1,1\n", "at gamma 1: from state rich"),
        ("fit in.csv --gamma 1", "x,y,a,r,next_x,next_y\n0,0,0,1,0,0\n", "--gamma"),
        ("fit in.csv --gamma 1 --regressor kernel", "x,y,a,r,next_x,next_y\n0,0,0,1,0,0\n", "--gamma"),
        ("fit in.csv --gamma 0.5 --score in.csv", LOG, "read as labels"),
        ("fit in.csv --gamma 0.5 --reward-range -9 9", FEATURES, "read as features"),
        ("fit in.csv --gamma 0.5 --delta 0.1", LOG, "--reward-range"),
        ("fit in.csv --gamma 0.5 --reward-range 0 5", LOG, "guess. Confirm it with --episode-ends terminal,"),
        ("fit in.csv --gamma 0.5 --reward-range 0 1 --episode-ends terminal", LOG, "5"),
        ("fit in.csv --gamma 0.5 --reward-range 0 1", "s,a,r,done,timeout\n0,0,1,0,1\n0,0,1,1,0\n", "final state"),
        ("fit in.csv --gamma 0.5 --reward-range 0 1", "s,a,r,sp\n0,0,1,0\n", "--start"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_is_one_line_and_writes_nothing(run, command, text, message):
    error = run(command + " --out out.csv", text, fails=True)
    assert message in error
    assert error.rstrip("\n").isprintable()
    assert os.listdir() == ["in.csv"]


@pytest.mark.parametrize("out", ["in.csv", "./in.csv", "soft.csv", "hard.csv", "new.csv"])
def test_an_input_is_never_overwritten(run, out):
    Path("in.csv").write_text(FEATURES)
    Path("new.csv").write_text(FEATURES)
    os.symlink("in.csv", "soft.csv")
    os.link("in.csv", "hard.csv")
    assert "also an input" in run(f"fit in.csv --gamma 0.5 --score new.csv --out {out}", fails=True)
    assert Path(out).read_text() == FEATURES


@pytest.mark.parametrize(("out", "message"), [("no/out.csv", "folder"), (".", "regular"), ("out.parquet", "CSV")])
def test_a_bad_output_name_is_refused(run, out, message):
    assert message in run(f"solve in.csv --gamma 0.5 --out {out}", MODEL, fails=True)


def test_labels_stay_text_in_a_spreadsheet_and_a_terminal(run):
    plain = ["-1", "+2.5", "-10%", "-", "--", "a,b", 'say "hi"', "\x1b[31mred", "two\nlines", "x;=1+1"]
    formulas = ["=1+1", "@SUM(A1)", "-2+3", "+A1"]
    quoted = [label.replace('"', '""') for label in plain + formulas]
    text = "s,a,r,sp,done\n" + "".join(f'"{label}",go,1,,1\n' for label in quoted)
    assert "4 would be formulas" in run("fit in.csv --gamma 0.5 --out out.csv", text)
    assert {row[0] for row in written()} == {*plain, *(f"'{label}" for label in formulas)}
    assert '"x;=1+1"' in Path("out.csv").read_text()
    run("fit in.csv --gamma 0.5 --out out.csv --verbatim")
    assert {row[0] for row in written()} == {*plain, *formulas}
    assert {row["state"] for row in json.loads(run("fit in.csv --gamma 0.5 --json"))["policy"]} == {*plain, *formulas}
    assert all(line.isprintable() for line in run("fit in.csv --gamma 0.5").split("\n"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_full_disk_keeps_the_old_file(tmp_path):
    (tmp_path / "in.csv").write_text(LOG)
    (tmp_path / "out.csv").write_text("old")
    limited = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (25, 25)); "
        "runpy.run_module('jfqi', run_name='__main__')"
    )
    command = [sys.executable, "-B", "-c", limited, "fit", tmp_path / "in.csv", "--gamma", "0.5", "--out"]
    done = subprocess.run([*command, tmp_path / "out.csv"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == f"jfqi: cannot write {tmp_path / 'out.csv'}: File too large\n"
    assert ((tmp_path / "out.csv").read_text(), sorted(os.listdir(tmp_path))) == ("old", ["in.csv", "out.csv"])
