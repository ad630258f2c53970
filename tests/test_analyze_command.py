"""`jfqi analyze`, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jfqi
from jfqi._cli import main
from tests import oracles
from tests.instances import trap

TRAP = "state,action,next_state,probability,reward,done\n$a$\x1b,quit,$a$\x1b,1,1,1\n$a$\x1b,stay,$a$\x1b,1,0.5,0\n"


@pytest.fixture
def analyze(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trap.csv").write_text(TRAP)
    np.save("F.npy", trap()[1])

    def run(line):
        try:
            status = main(["analyze", *line.split()])
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert (printed.err == "") if status == 0 else (printed.out == "" and printed.err.count("\n") == 1)
        return status, printed.out or printed.err

    return run


def test_the_example_teaches_and_needs_no_optional_package():
    script = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "gymnasium", "polars", "h5py", "sklearn", "pandas"]))
from jfqi._cli import main
sys.exit(main(["analyze"]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    words = " ".join(done.stdout.decode("ascii").split())
    for phrase in ("closure holds", "inherent Bellman error", "path members", "suboptimality 0:", "main risk"):
        assert phrase in words
    assert words.startswith("On this log FQI finds an optimal policy.")
    assert "on 10,000 rows, except with probability 0.05, the loss is at most 0. Textbook" in words


def test_a_model_file_and_a_class_file(analyze):
    status, printed = analyze("trap.csv --gamma 0.9 --class F.npy --iterations 5 --rows 1e12 --json --out a/b")
    facts = json.loads(printed)
    assert (status, facts["path"], facts["rows"], facts["cycle_length"]) == (0, [1] * 5, 10**12, 1)
    assert (facts["suboptimality"], facts["inherent_bellman_error"]) == pytest.approx((4, 0.405))
    assert (facts["realizable"], facts["closed"], facts["vacuous"]) == (True, False, True)
    assert facts["concentrability"]["worst_state"] == "$a$\x1b"
    assert sorted(path.name for path in Path("a/b").iterdir()) == ["analysis.json", "analysis.png"]
    assert json.loads(Path("a/b/analysis.json").read_text()) == facts
    assert Path("a/b/analysis.png").read_bytes().startswith(b"\x89PNG")

    words = " ".join(analyze("trap.csv --gamma 0.9 --class F.npy --iterations 5")[1].split())
    for phrase in ("closure fails", "state $a$\\x1b at time 0", "suboptimality 4:", "That is vacuous", "No number of"):
        assert phrase in words
    assert "it needs more iterations and a class that is nearer to closed." in words
    assert "it needs a class that" in " ".join(analyze("trap.csv --gamma 0.9 --class F.npy")[1].split())


def test_the_figure_marks_what_fqi_picks_from_the_whole_class(analyze, monkeypatch):
    F = np.random.default_rng(0).uniform(0, 5, (300, 1, 2))
    np.save("many.npy", F)
    figures = []
    monkeypatch.setattr("jfqi._cli.analyze._replicate", lambda *_: None)
    monkeypatch.setattr("jfqi._cli.analyze._write", lambda folder, text, figure: figures.append(figure))
    monkeypatch.setattr("jfqi.plots._MOST_TICKS", 300)
    analyze("trap.csv --gamma 0.9 --class many.npy --iterations 5 --rows 1e15 --no-sharp --out a")
    ax = figures[0].axes[-2]
    members, targets = (
        np.array([int(tick.get_text()) for tick in axis.get_ticklabels()]) for axis in (ax.xaxis, ax.yaxis)
    )
    picks = oracles.distances(F, F[targets], trap()[0]).argmin(1)
    assert members[ax.lines[0].get_xdata()].tolist() == picks.tolist()


def test_gymnasium_at_gamma_one(analyze):
    facts = json.loads(analyze("--gym CliffWalking-v1 --gamma 1 --members 64 --iterations 30 --json")[1])
    assert (facts["optimal_value"], facts["members"], facts["bound"]) == (-13, 64, "inf")
    assert facts["suboptimality"] == pytest.approx(0, abs=1e-9)
    words = analyze("--gym CliffWalking-v1 --gamma 1 --members 64 --iterations 30")[1]
    assert "No textbook guarantee: gamma is 1" in words
    assert facts["sharp_bound"] == 0


def test_the_seed_decides_the_log_and_not_the_class(analyze):
    first, again, other = (json.loads(analyze(f"--rows 1000 --seed {seed} --json")[1]) for seed in (1, 1, 2))
    assert first == again
    assert first["deviation"] != other["deviation"]
    assert first["bound"] == other["bound"]
    assert first["optimal_value"] == jfqi.solve(jfqi.problems.chain(3, slip=0.2, gamma=0.7)).value
    rows = int(first["rows_to_say_anything"])
    assert [json.loads(analyze(f"--rows {n} --no-sharp --json")[1])["vacuous"] for n in (rows - 1, rows)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trap.csv", "--gamma"),
        ("trap.csv --gym FrozenLake-v1", "not allowed with"),
        ("--gym Nowhere-v0", "--gym Nowhere-v0"),
        ("--gym CartPole-v1", "no transition table"),
        ("--class F.npy", "needs numbers of shape (N, 3, 2)"),
        ("--class trap.csv", "trap.csv is not an array"),
        ("--class objects.npy", "objects.npy is not an array"),
        ("--class missing.npy", "missing.npy"),
        ("--class nan.npy", "F[0, 0, 0] is nan"),
        ("--start 2", "--start says how to read a MODEL"),
        ("--rows 2.5", "not a whole number"),
        ("--members 1e9", "over the limit"),
        ("--gamma 1.5", "gamma is 1.5"),
        ("--delta 2", "delta is 2"),
        ("--out trap.csv", "not a folder"),
    ],
)
def test_a_failure_is_one_line(analyze, line, message):
    np.save("objects.npy", np.full((1, 3, 2), None))
    np.save("nan.npy", np.full((1, 3, 2), np.nan))
    status, printed = analyze(line)
    assert status != 0
    assert message in printed
