"""Models from files."""

import jax
import numpy as np
import pytest

import jfqi

HEADER = "idstatefrom,idaction,idstateto,probability,reward"
TWO_STATES = "1,go,1,0.6,1 / 1,go,2,0.4,1 / 2,go,1,0.4,0 / 2,go,2,0.6,0"


@pytest.fixture
def read(tmp_path):
    def read(rows, gamma=0.5, header=HEADER, **options):
        (tmp_path / "model.csv").write_text(f"{header} / {rows}\n".replace(" / ", "\n"), encoding="utf-8")
        return jfqi.read_mdp(tmp_path / "model.csv", gamma=gamma, **options)

    return read


@pytest.mark.parametrize(
    ("rows", "gamma", "v"),
    [
        (" / ".join([f"0,0,0,{np.float32(1 / 3)},3"] * 3), 0.5, [6]),
        ("0,0,0,0.5,1 / 0,0,0,0.5,1", 0.5, [2]),
        ("0,0,0,1,-1 / 1,1,1,1,0", 0.5, [-2, 0]),
        (TWO_STATES, 0.99, [50.62344, 49.37656]),
        ("0,0,1,1,0 / 1,0,0,1,0", 0.99, [0, 0]),
        ("0,0,1,1,1 / 1,0,0,1,1", 0.99, [100, 100]),
        (" / ".join(f"0,{action},{to},0.5,1" for action in range(25) for to in (0, 1)), 1, [2, 0]),
    ],
    ids=["float32 thirds", "repeated line", "barred action", "slow mixing", "all 0", "all 1", "identical actions"],
)
def test_optimal_values(read, rows, gamma, v):
    np.testing.assert_allclose(jfqi.solve(read(rows, gamma)).v, v, atol=1e-5)


def test_endings_at_gamma_one(read):
    by_state = read("s,loop,s,1,-1 / s,stop,z,1,-1", 1)
    by_flag = read("s,loop,s,1,-1,0 / s,stop,,1,-1,1", 1, header="s,a,sp,p,r,done")
    assert jfqi.solve(by_state).q[0].tolist() == jfqi.solve(by_flag).q[0].tolist() == [-2, -1]
    assert (by_state.states, by_state.actions, by_state.terminal.tolist()) == (("s", "z"), ("loop", "stop"), [0, 1])
    with pytest.raises(ValueError, match="unbounded"):
        jfqi.solve(read("0,0,0,1,1", 1))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x,go,x,0.7,0 / x,go,y,0.7,0", r"model\.csv: state x, action go: .* sum to 1\.4, not 1 \(lines 2, 3\)"),
        ("x,go,x,0,0", "barred.*terminal"),
        ("x,go,x,1.5,0 / x,go,y,-0.5,0", "line 3, column 'probability'.*negative"),
        ("x,go,x,100%,0", "line 2, column 'probability'"),
        ("x,go,x,1,", "line 2, column 'reward'"),
        ("x,go,,1,0", "line 2, column 'idstateto'"),
        ("x,go,X,1,0", "letter case"),
    ],
)
def test_a_bad_model_is_refused(read, rows, message):
    with pytest.raises(ValueError, match=message):
        read(rows)


def test_many_models_in_one_file_are_never_rescaled(read):
    with pytest.raises(ValueError, match=r"state 0, action 0: probabilities sum to 100,.*'idoutcome'"):
        read(" / ".join(f"0,0,0,1,5,{k}" for k in range(100)), header=HEADER + ",idoutcome")


def test_a_spreadsheets_model_is_the_same_model(read):
    rows = TWO_STATES.replace(",", ";").replace(".", ",") + " / ;;;;"
    model = read(rows, header="\ufeffMy model\r\n\r\nFrom;Action;To;Prob;Reward")
    assert jax.tree.all(jax.tree.map(np.array_equal, model, read(TWO_STATES)))


def test_the_start_is_given_in_labels(read):
    assert read(TWO_STATES, start=2).start.tolist() == [0, 1]
    assert read(TWO_STATES, start={"2": 0.25, "1": 0.75}).start.tolist() == [0.75, 0.25]
    with pytest.raises(ValueError, match="'0' is not one of its states"):
        read(TWO_STATES, start=0)


def test_a_model_stands_wherever_an_mdp_does(read):
    model = read(TWO_STATES)
    assert model.with_gamma(0.9).states == ("1", "2")
    np.testing.assert_allclose(jax.jit(jfqi.solve)(model).v, jfqi.solve(model).v, rtol=1e-6)
    assert len(jfqi.sample(jax.random.key(0), model, 5)) == 5


def test_arrays_in_either_layout(tmp_path):
    P = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
    for transitions in P, P.swapaxes(0, 1):
        np.savez(tmp_path / "forest.npz", P=transitions, R=[[0, 0], [0, 1], [4, 2]])
        v = jfqi.solve(jfqi.read_mdp(tmp_path / "forest.npz", gamma=0.9)).v
        np.testing.assert_allclose(v, [26.244, 29.484, 33.484])


def test_a_cube_needs_its_layout(tmp_path):
    np.savez(tmp_path / "cube.npz", P=[[[1, 0], [1, 0]], [[0, 1], [0, 1]]], R=[[0, 0], [1, 1]])
    with pytest.raises(ValueError, match="layout='sas'"):
        jfqi.read_mdp(tmp_path / "cube.npz", gamma=0.5)
    values = [jfqi.solve(jfqi.read_mdp(tmp_path / "cube.npz", gamma=0.5, layout=layout)).v for layout in ("sas", "ass")]
    np.testing.assert_allclose(values, [[0, 2], [1, 2]], atol=1e-12)
