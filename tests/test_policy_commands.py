"""`jfqi fit`'s verdict and files, `jfqi act` and `jfqi evaluate`, as a user runs them."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import jfqi
from jfqi._cli import table_page
from jfqi._cli.verdict import interval
from tests.test_cli import FEATURES, LOG, run  # noqa: F401

# ruff: noqa: F811

SHOP = "price,move,reward,done\n" + "low,buy,1,1\nlow,sell,0,1\nhigh,buy,0,1\nhigh,sell,5,1\n-x,buy,3,1\n" * 40
NAMES = "--state price --action move"


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def saved(run):
    return run(f"fit in.csv --gamma 0.9 {NAMES} --save p.jfqi --out p.csv", SHOP)


def evaluated(run, table, log="in.csv"):
    Path("table.csv").write_text(table)
    return json.loads(run(f"evaluate {log} --gamma 0.9 {NAMES} --policy table.csv --json"))


def test_fit_ends_with_the_assumptions_and_the_verdict(run, saved):
    assumptions, verdict = saved.splitlines()[-2:]
    assert assumptions.startswith("assumptions       no log can check")
    assert verdict == "verdict           better than the logged behaviour"
    assert "never acts in gets the action 'buy'" in saved
    found = json.loads(run(f"fit in.csv --gamma 0.9 {NAMES} --json"))
    assert (found["estimate"]["value"], found["estimate"]["behaviour"]) == pytest.approx((3, 1.8))


@pytest.mark.parametrize(("text", "options", "reason"), [(LOG, "", "only"), (FEATURES, "--neighbours 1", "cross-fit")])
def test_fit_gives_a_reason_in_place_of_a_number(run, text, options, reason):
    lines = run(f"fit in.csv --gamma 0.5 {options}", text).splitlines()
    assert lines[-3].startswith("estimate          none: ")
    assert reason in lines[-3]
    assert lines[-1].startswith("verdict           not shown")


def test_act_keeps_each_row_and_says_which_were_never_seen(run, saved):
    Path("rows.csv").write_text("Day 1\nid;Price;action\n007;high;x\n=2;new;\n3;low;y\n")
    assert "1 row(s) get the fallback, 'buy', in the state(s) 'new'" in run("act p.jfqi rows.csv --out out.csv")
    assert rows_of("out.csv") == [
        ["id", "Price", "input action", "action", "value", "support"],
        ["007", "high", "x", "sell", "5.0", "40"],
        ["'=2", "new", "", "buy", "", "0"],
        ["3", "low", "y", "buy", "1.0", "40"],
    ]


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("price\nhigh\ns a, r\n", ""),
        ('"state"\r\n"high"\r\n"s a, r"', ""),
        ("the cost\nhigh\ns a, r\n", "--state the_cost"),
    ],
)
def test_act_reads_a_file_of_one_column(run, saved, text, option):
    Path("rows.csv").write_text(text)
    found = json.loads(run(f"act p.jfqi rows.csv --json {option}"))["actions"]
    assert [list(row.values())[:3] for row in found] == [["high", "sell", 5], ["s a, r", "buy", None]]


def test_act_matches_typed_columns_to_a_text_log(run):
    run("fit in.csv --gamma 0.9 --states-are labels --save p", "state_x,state_y,a,r,done\n1,0.10,l,1,1\n2,0.10,r,1,1\n")
    frame = pl.DataFrame(
        {"state_y": pl.Series([0.1, 0.1], dtype=pl.Float32), "state_x": [2.0, 1.0], "tag": [[1], None]}
    )
    frame.write_parquet("rows.parquet")
    found = json.loads(run("act p rows.parquet --json"))["actions"]
    assert [(row["state_y"], row["tag"], row["action"]) for row in found] == [(0.1, "[1]", "r"), (0.1, None, "l")]


def test_evaluate_takes_a_table_of_actions_or_of_probabilities(run, saved):
    found = evaluated(run, "state,action\nlow,sell\nhigh,buy\nlow,sell\n'-x,buy\nelsewhere,buy\n")
    assert (found["estimate"]["value"], found["verdict"]) == (pytest.approx(0.6), "worse")
    found = evaluated(run, "Price;Move;prob\nlow;buy;0,25\nlow;sell;0,75\nhigh;sell;1\n-x;buy;1\n")
    assert found["estimate"]["value"] == pytest.approx(0.4 * 0.25 + 0.4 * 5 + 0.2 * 3)
    found = evaluated(run, "state,action\nlow,buy\nhigh,sell\n")
    assert "1 state(s), with 20.0% of the rows" in found["notes"]["not listed"]
    assert found["estimate"]["unsupported"] == pytest.approx(0.2)
    found = evaluated(run, "state,action\nlow,steal\nhigh,steal\n-x,buy\n")
    assert (found["estimate"]["value"], found["verdict"]) == (None, "not shown")


def test_evaluate_uses_the_fallback_of_a_saved_policy(run, saved):
    Path("later.csv").write_text("state,action,reward,done\n" + "new,buy,8,1\nnew,sell,0,1\nhigh,sell,2,1\n" * 40)
    os.rename("p.jfqi", "p.npz")
    found = json.loads(run("evaluate later.csv --gamma 0.9 --policy p.npz --json"))
    assert found["estimate"]["value"] == pytest.approx(6)
    assert "66.7% of the rows, get the fallback, 'buy': 'new'" in found["notes"]["never seen"]


@pytest.mark.parametrize("regressor", ["auto", "table"])
def test_evaluate_does_not_flatter_a_policy_on_the_log_that_chose_it(run, regressor):
    random = np.random.default_rng(0)
    text = "s,a,r,done\n" + "".join(f"s{k % 40},{random.integers(10)},{random.normal()},1\n" for k in range(2000))
    fitted = json.loads(run(f"fit in.csv --gamma 0.9 --regressor {regressor} --save p --out p.csv --json", text))
    for policy in ("p", "p.csv"):
        found = json.loads(run(f"evaluate in.csv --gamma 0.9 --policy {policy} --json"))
        assert (found["estimate"], found["verdict"]) == (fitted["estimate"], "not shown")


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("act p.csv x.csv", "price\nlow\n", "not a saved policy"),
        ("act absent x.csv", "price\nlow\n", "no such file"),
        ("act p.jfqi x.csv", "low\nhigh\n", "needs its name as a header"),
        ("act p.jfqi x.csv", "id,cost\n1,low\n", "'price', but there are 'id', 'cost'"),
        ("act p.jfqi x.csv", "id,price\n1,low\n2,\n", "line 3, column 'price': the cell is blank"),
        ("act p.jfqi x.csv", "price,price\nlow,high\n", "two columns"),
        ("act p.jfqi x.csv", "price\nLow\n", "--exact-labels"),
        ("act p.jfqi x.csv --state cost", "id,state\n1,low\n", "names the column 'cost'"),
        ("act p.jfqi x.csv --out x.csv", "price\nlow\n", "also an input"),
        ("evaluate", "state,action\nlow,buy\nlow,sell\n", "column called probability (lines 2, 3)"),
        ("evaluate", "state,action,p\nlow,buy,0.5\nlow,sell,0.4\n", "sum to 0.9, not 1"),
        ("evaluate", "state,action,p\nlow,buy,2\nlow,sell,-1\n", "negative"),
        ("evaluate", "state,action\n0,buy\n", "none of the log's states"),
        ("evaluate", "state,action\nlow,0\n", "none of the log's actions"),
        ("evaluate", "state,action\nlow,Buy\n", "differs from the log's 'buy'"),
        ("fit x.csv --gamma 0.9 --save q --regressor knn", FEATURES, "--save needs the default regressor"),
        ("fit x.csv --gamma 0.9 --save q --neighbours 2", FEATURES, "--save needs the default regressor"),
        ("fit in.csv --gamma 0.9 --score x.csv --save x.csv", FEATURES, "also an input"),
        ("fit x.csv --gamma 0.9 --report q --neighbours 2", FEATURES, "--report needs the default regressor"),
        ("fit x.csv --gamma 0.9 --regressor table", FEATURES, "--regressor table needs states that are labels"),
        ("fit x.csv --gamma 0.9 --regressor kernel --neighbours 2", FEATURES, "is for --regressor knn"),
        ("fit x.csv --gamma 0.9 --regressor knn", LOG, "--regressor knn needs states that are features"),
        ("fit x.csv --gamma 0.9 --save x.csv", LOG, "also an input"),
        ("fit x.csv --gamma 0.9 --save q.csv", LOG, "--out does"),
        ("fit x.csv --gamma 0.9 --save q --out q", LOG, "written twice"),
        ("fit x.csv --gamma 0.9 --save no/q", LOG, "folder does not exist"),
        ("fit x.csv --gamma 0.9 --report x.csv/q", LOG, "not a folder"),
    ],
    ids=lambda value: value[:30],
)
def test_an_error_names_its_cause_and_writes_nothing(run, saved, command, text, message):
    Path("x.csv").write_text(text)
    if command == "evaluate":
        command += f" in.csv --gamma 0.9 {NAMES} --policy x.csv"
    assert message in run(command, fails=True)
    assert sorted(os.listdir()) == ["in.csv", "p.csv", "p.jfqi", "x.csv"]


def test_the_report_holds_the_numbers_and_draws_any_label(run):
    text = "s,a,r,done\n" + "$\\bad{$,=1+1,0,1\n$\\bad{$,=1+1,0,1\n$\\bad{$,売る,1,1\ny,=1+1,2,1\n" * 30
    run("fit in.csv --gamma 0.9 --report a/b --save p", text)
    assert rows_of("a/b/states.csv")[1:] == [
        ["$\\bad{$", "売る", "1.0", "30", "90", "'=1+1", "60"],
        ["y", "'=1+1", "2.0", "30", "30", "'=1+1", "30"],
    ]
    assert json.loads(Path("a/b/report.json").read_text())["estimate"]["value"] == pytest.approx(1.25)
    assert Path("a/b/report.png").read_bytes().startswith(b"\x89PNG")
    value, _, support, shares, departures = table_page.page(jfqi.load_policy("p"), "in.csv").axes
    assert [line.get_xdata()[0] for line in value.lines[1::2]] == pytest.approx([0.75, 1.25])
    assert [bar.get_height() for bar in support.containers[0]] == [0, 0, 0, 1]
    assert [bar.get_height() for bar in shares.patches] == [0.75, 0.25, 0.25, 0.75]
    assert [bar.get_width() for bar in departures.patches] == pytest.approx([1 / 3, 2 / 3, 0])
    assert departures.get_yticklabels()[0].get_text().startswith("$\\bad{$:  =1+1 → ")


def test_a_report_with_no_estimate_says_why(run):
    run("fit in.csv --gamma 0.5 --save p", LOG)
    assert (
        "There is no estimate: the log has only"
        in table_page.page(jfqi.load_policy("p"), "").axes[0].texts[0].get_text()
    )


def test_intervals_show_the_digits_that_matter():
    assert interval(0.85112, 0.82603, 0.87121) == "0.851 (0.826 to 0.871)"
    assert interval(10204.4, 9381.2, 10936.0) == "10,204 (9,381 to 10,936)"
    assert interval(2e-9, 1e-9, 3e-9) == "2e-09 (1e-09 to 3e-09)"
    assert interval(1, -np.inf, np.inf) == "1 (-inf to inf)"
