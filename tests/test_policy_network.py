"""The default policy for features: saving it, loading it, and `jfqi act`."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import polars as pl
import pytest

import jfqi
from jfqi import InputError
from jfqi._learn import storage
from jfqi.regressors import CautiousMLP
from tests.test_cli import run  # noqa: F401

# ruff: noqa: F811

FIXTURE = Path(__file__).parent / "fixtures" / "network-v1.jfqi"
STATE = ["size", "hue", "wet"]
SMALL = CautiousMLP((8,), steps=2000)
ROWS = {"wet": [True, False, False, True], "hue": ["red", "blue", "blue", "pink"], "size": [0.5, 0.5, None, -0.5]}
BEST = ["buy", "sell", "buy", "buy"]


def shop():
    """Buying pays 1 for what is red or has no size, and selling for all else. Red is commonest."""
    random = np.random.default_rng(0)
    size = np.where(random.random(600) < 0.2, np.nan, random.normal(size=600))
    hue = random.choice(["red", "blue"], 600, p=[0.6, 0.4])
    action = random.choice(["buy", "sell"], 600)
    reward = 1.0 * (((hue == "red") | np.isnan(size)) == (action == "buy"))
    columns = {"size": size, "hue": hue, "wet": random.random(600) < 0.5, "action": action, "reward": reward}
    return pl.DataFrame(columns).with_columns(done=True)


def test_the_command_saves_what_a_fresh_process_acts_with(run):
    printed = run(
        "fit in.csv --gamma 0.5 --state size,hue,wet --save p.jfqi --out own.csv --report r", shop().write_csv()
    )
    assert "the whole policy is in p.jfqi" in printed
    assert printed.splitlines()[-1].split(None, 1) == ["verdict", "better than the logged behaviour"]
    changed = dict(pl.read_csv("r/columns.csv").rows())
    assert list(changed) == ["hue", "size", "wet"] and changed["wet"] == 0 and Path("r/report.png").exists()
    shop().select(reversed(shop().columns)).write_parquet("rows.parquet")
    command = [sys.executable, "-m", "jfqi", "act", "p.jfqi", "rows.parquet", "--out", "again.csv"]
    subprocess.run(command, check=True, capture_output=True)
    again, own = (pl.read_csv(name) for name in ("again.csv", "own.csv"))
    assert own["wet"].equals(shop()["wet"])
    found = json.loads(run("evaluate rows.parquet --gamma 0.5 --state wet,hue,size --policy p.jfqi --json"))
    assert found["estimate"] == json.loads(Path("r/report.json").read_text())["estimate"]
    assert again["action"].equals(own["action"])
    np.testing.assert_allclose(again["value"], own["value"], rtol=0, atol=1e-12)
    assert jfqi.load_policy("p.jfqi").act(ROWS).tolist() == BEST


def test_a_loaded_policy_is_the_fit_that_was_saved(tmp_path):
    log = jfqi.from_frame(shop(), state=STATE)
    policy = jfqi.learn(log, 0.5, regressor=SMALL)
    policy.save(tmp_path / "policy")
    loaded = jfqi.load_policy(tmp_path / "policy")
    fit = jfqi.fqi(SMALL, log, 0.5, SMALL.iterations(log, 0.5))
    assert (loaded.labels, loaded.method) == (log.labels, policy.method)
    np.testing.assert_array_equal(loaded.values(shop()), fit.values(log.state))
    np.testing.assert_array_equal(loaded.choose(log.state), fit.act(log.state))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(loaded.choose)(log.state), fit.act(log.state))
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "policy").read_bytes()


@pytest.mark.parametrize(
    ("name", "values"),
    [("network", [0.99998, 0.99973, 0.99975, 0.99998]), ("networks", [0.9997, 0.99497, 0.80444, 0.9997])],
)
def test_a_file_of_version_one_still_loads(name, values):
    policy = jfqi.load_policy(FIXTURE.with_name(f"{name}-v1.jfqi"))
    assert policy.act(ROWS).tolist() == BEST
    assert policy.values(ROWS).tolist() == pytest.approx(values, abs=2e-5)
    assert policy.act(pl.DataFrame(ROWS).clear()).shape == (0,)


def test_act_keeps_the_files_columns_and_counts_new_categories(run):
    text = "id;Hue;value;wet;size\n07;blue;x;no;1.234\n08;blue;y;no;\n09;pink;z;yes;2.500\n"
    assert "--decimal" in run(f"act {FIXTURE} in.csv", text, fails=True)
    found = json.loads(run(f"act {FIXTURE} in.csv --decimal . --json"))
    assert (found["rows"], found["unseen_rows"]) == (3, 1)
    assert list(found["actions"][0]) == ["id", "Hue", "input value", "wet", "size", "action", "value"]
    assert [(row["id"], row["action"]) for row in found["actions"]] == [("07", "sell"), ("08", "buy"), ("09", "buy")]
    assert "never seen        none" in run(f"act {FIXTURE} in.csv", "size,hue,wet\n1,red,0\n")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("size,hue\n1,red\n", "", "'wet'"),
        ("size,hue,wet\n1,red,\n", "", "line 2, column 'wet': the cell is blank; the log has no blank"),
        ("size,hue,wet,size\n1,red,1,2\n", "", "two columns called 'size'"),
        ("size,hue,wet\n1,red,1\n", "--state size", "reads the columns 'size', 'hue', 'wet'"),
    ],
)
def test_act_refuses_rows_that_do_not_fit(run, text, options, message):
    assert message in run(f"act {FIXTURE} in.csv {options}", text, fails=True)


def changed(folder, change):
    with storage.opened(FIXTURE, {"network": None}) as contents:
        change(*contents)
    storage.write(folder / "changed.jfqi", contents)
    return folder / "changed.jfqi"


@pytest.mark.parametrize(
    "change",
    [
        lambda header, _: header["columns"].pop(),
        lambda header, _: header["columns"][0].update(median="inf"),
        lambda header, _: header["columns"][0].update(kind="date"),
        lambda header, _: header["columns"][1].update(commonest=2),
        lambda header, _: header["columns"][1].update(categories=["red", "red"]),
        lambda header, _: header["actions"]["labels"].pop(),
        lambda header, _: header.update(shape=[4, 2]),
        lambda _, arrays: arrays.pop("q1"),
        lambda _, arrays: arrays.pop("scale"),
        lambda _, arrays: arrays["q0"].fill(np.nan),
    ],
)
def test_parts_that_do_not_fit_together_are_damage(tmp_path, change):
    with pytest.raises(InputError, match="is damaged"):
        jfqi.load_policy(changed(tmp_path, change))


def test_features_with_no_names_act_on_arrays_only(run, tmp_path):
    path = changed(tmp_path, lambda header, _: header.update(columns=[]))
    assert jfqi.load_policy(path).act([0.5, 0, 1, 0, 0]) == "sell"
    with pytest.raises(InputError, match="no names"):
        jfqi.load_policy(path).act(ROWS)
    assert "no names" in run(f"act {path} in.csv", "x,y\n1,2\n", fails=True)
