"""What a log means: endings, cuts, steps, labels and features."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfqi
from jfqi._io import from_frame
from jfqi.regressors import Table


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_text(text.replace(" / ", "\n") + "\n", encoding="utf-8")
        return jfqi.read_log(tmp_path / "log.csv", **options)

    return read


def moves(log):
    """The transitions in the user's labels; None follows an ending."""
    rows = zip(log.state, log.action, log.reward, log.next_state, log.done, strict=True)
    return [(log.states[s], log.actions[a], r, None if done else log.states[t]) for s, a, r, t, done in rows]


def table(log, gamma=0.9):
    return jfqi.fqi(Table(), log, gamma, 1000)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("s,a,r,sp,terminated,truncated / 0,0,1,0,false,true", 10),
        ("s,a,r,sp,truncated / 0,0,1,0,1", 10),
        ("s,a,r,sp,terminated,truncated / 0,0,1,0,true,true", 1),
        ("s,a,r,sp,done,terminated / 0,0,1,0,true,false", 10),
        ("episode,s,a,r,done / 7,0,0,5,1", 5),
    ],
)
def test_only_a_true_ending_stops_the_value(read, text, value):
    assert table(read(text)).q[0, 0] == pytest.approx(value)


def test_a_time_out_is_not_joined_to_the_next_episode(read):
    log = read("state,action,reward,terminal,timeout / 0,a,1,0,0 / 1,a,2,0,1 / 2,a,3,0,0 / 3,a,4,1,0")
    assert moves(log) == [("0", "a", 1, "1"), ("2", "a", 3, "3"), ("3", "a", 4, None)]
    assert (log.summary.unusable_rows, log.summary.unusable_at) == (1, "line 3")
    assert log.episode.tolist() == [0, 1, 1]


def test_an_untried_action_is_counted_and_never_preferred(read):
    log = read("s,a,r,sp,done / x,0,-1,x,1 / y,1,0,y,1")
    assert table(log).policy[log.states.index("x")] == 0
    assert log.summary.untried_pairs == 2


def test_a_state_never_acted_in_is_an_ending_unless_a_flag_says_otherwise(read):
    log = read("s,a,r,sp / x,0,-1,y")
    assert (table(log).q[0, 0], log.summary.assumed_terminal, log.summary.endings) == (-1, 1, 1)
    for log in read("s,a,r,sp,done / x,0,-1,y,false"), read("s,a,r,sp / x,0,-1,y", episode_ends="cut"):
        assert table(log).q[0, 0] == pytest.approx(-10)
        assert (log.summary.dead_ends, log.summary.assumed_terminal) == (1, 0)


@pytest.mark.parametrize(
    "labels",
    [
        ("0", "2", "3"),
        ("1", "2", "10"),
        ("7", "290112", "9007199254740993"),
        ("1.0", "2.0", "3.0"),
        ("NA", "None", "é"),
    ],
)
def test_labels_come_back_as_typed(read, labels):
    log = read("s,a,r,sp,done / " + " / ".join(f"{label},{label},1,{label},0" for label in reversed(labels)))
    assert log.states == log.actions == labels
    assert log.state.tolist() == [2, 1, 0]
    assert log.allowed.shape == (3, 3)


def test_ids_that_a_blank_turned_into_floats_are_the_same_states(read):
    log = read("s,a,r,sp / 1,0,0,2.0 / 2,0,1, / 1,0,0,NaN")
    assert moves(log) == [("1", "0", 0, "2"), ("2", "0", 1, None), ("1", "0", 0, None)]


@pytest.mark.parametrize("pair", [("Left", "left"), ("07", "7"), ("1.10", "1.1"), ("a\xa0b", "a b"), ("go.", "go")])
def test_labels_that_look_alike_need_the_users_word(read, pair):
    text = f"s,a,r,sp / x,{pair[0]},0,x / x,{pair[1]},0,x"
    with pytest.raises(ValueError, match=r"line 2, column 'a'.*exact_labels=True"):
        read(text)
    assert set(read(text, exact_labels=True).actions) == set(pair)


def test_given_labels_fix_the_ids(read):
    log = read("s,a,r,sp,done / 3,up,0,1.0,0", states=range(5), actions=["wait", "up"])
    assert (log.state[0], log.action[0], log.next_state[0], log.allowed.shape) == (3, 1, 1, (5, 2))
    with pytest.raises(ValueError, match=r"line 2, column 's'.*not among"):
        read("s,a,r,sp / 3,up,0,1", states=range(2))


def test_a_repeated_row_counts_each_time(read):
    assert table(read("s,a,r,sp,done" + " / 0,0,1,0,1" * 3 + " / 0,0,5,0,1")).q[0, 0] == 2


def test_flags_an_index_column_and_a_constant_feature_are_read_as_meant(read):
    rows = [f"{k},{k / 2},7,0,1,{k / 2 + 0.5},7,{flag}" for k, flag in enumerate(["True", "false", "1", "0", "1.0"])]
    log = read(",x,c,action,reward,next_x,next_c,done / " + " / ".join(rows))
    assert log.done.tolist() == [True, False, True, False, True]
    assert (log.features, log.summary.unused_columns) == (("x", "c"), ())
    assert log.next_state[1].tolist() == [1, 7]
    assert np.isfinite(jfqi.fqi(jfqi.regressors.KNN(2), log, 0.5, 50).predict(log.state)).all()


@pytest.mark.parametrize("cell", ["", "nan", "inf", "NA", "#DIV/0!"])
def test_a_bad_reward_is_refused_with_file_line_and_column(read, cell):
    with pytest.raises(ValueError, match=r"log\.csv: line 7, column 'Reward'"):
        read(f'Title / s,a,Reward,sp / "two\nlines",0,1,0 /  / 0,0,1,0 / 0,0,{cell},0')


CLOSED = "episode,t,state,action,reward / A,0,p,l,1 / A,1,q,r,2 / A,,z,, / B,0,q,l,3 / B,,p,,"


def test_unflagged_episode_ends_need_the_users_word(read):
    with pytest.raises(ValueError, match=r"episode_ends='terminal' or episode_ends='cut'; or time_limit=2"):
        read(CLOSED)
    first = ("p", "l", 1, "q")
    assert moves(read(CLOSED, episode_ends="terminal")) == [first, ("q", "r", 2, None), ("q", "l", 3, None)]
    assert moves(read(CLOSED, episode_ends="cut")) == [first, ("q", "r", 2, "z"), ("q", "l", 3, "p")]
    assert moves(read(CLOSED, time_limit=2)) == [first, ("q", "r", 2, "z"), ("q", "l", 3, None)]
    with pytest.raises(ValueError, match="2 steps, over the limit of 1"):
        read(CLOSED, time_limit=1)


def test_a_time_limit_overrules_a_done_flag_that_includes_it(read):
    log = read("s,a,r,sp,done / 0,0,1,0,0 / 0,0,1,0,1 / 0,0,1,0,1", time_limit=2)
    assert log.done.tolist() == [False, False, True]


def test_blank_first_rows_show_that_actions_lie_on_the_next_row(read):
    text = ",ID,timestamp,action,reward,state1 / 0,1.0,1.0,,,0.5 / 1,1.0,2.0,1.0,7,1.5"
    text += " / 2,2.0,1.0,,,2.5 / 3,2.0,2.0,0.0,8,3.5"
    with pytest.raises(ValueError, match="next-row alignment"):
        read(text)
    log = read(text, episode_ends="cut")
    assert (log.state.tolist(), log.next_state.tolist()) == ([[0.5], [2.5]], [[1.5], [3.5]])
    assert (log.action.tolist(), log.reward.tolist(), log.actions) == ([1, 0], [7, 8], ("0.0", "1.0"))


def test_zeros_in_place_of_blanks_cannot_show_the_alignment(read):
    text = "episode,s,a,r,done / 1,p,l,0,0 / 1,q,r,1,0 / 1,z,,2,1"
    with pytest.raises(ValueError, match="alignment='reward-next-row'"):
        read(text)
    assert moves(read(text, alignment="reward-next-row")) == [("p", "l", 1, "q"), ("q", "r", 2, None)]
    with pytest.raises(ValueError, match=r"line 4, column 'r'.*no action on this row earns it"):
        read(text, alignment="same-row")


STEP = st.tuples(st.sampled_from("pqrs"), st.sampled_from("ab"), st.integers(-3, 3))
EPISODES = st.lists(st.tuples(st.lists(STEP, min_size=1, max_size=4), st.booleans()), min_size=1, max_size=4)


@pytest.mark.parametrize("layout", ["transitions", "flag on step", "flag on final state", "next row", "reward on next"])
@pytest.mark.parametrize("marks", ["none", "episode", "step", "shuffled"])
@given(episodes=EPISODES, random=st.randoms())
def test_every_layout_of_the_same_episodes_gives_the_same_log(layout, marks, episodes, random):
    rows, expected = [], []
    for number, (steps, ends) in enumerate(episodes):
        states = [state for state, _, _ in steps] + ["z"]
        actions, rewards = [action for _, action, _ in steps], [reward for _, _, reward in steps]
        expected.append(list(zip(states, actions, rewards, [*states[1:-1], None if ends else "z"], strict=False)))
        flagged = len(steps) - (layout in ("transitions", "flag on step"))
        actions = [None, *actions] if layout == "next row" else [*actions, None]
        rewards = [None, *rewards] if "next" in layout else [*rewards, None]
        for t in range(len(steps) + (layout != "transitions")):
            row = {"s": states[t], "a": actions[t], "r": rewards[t]}
            row |= {"terminal": ends and t == flagged, "timeout": not ends and t == flagged}
            row |= {"sp": states[t + 1]} if layout == "transitions" else {}
            row |= {"episode": number} if marks in ("episode", "shuffled") else {}
            rows.append(row | ({"step": t} if marks in ("step", "shuffled") else {}))
    if marks == "shuffled":
        random.shuffle(rows)
    log = from_frame({name: [row[name] for row in rows] for name in rows[0]})
    found = [[move for move, k in zip(moves(log), log.episode, strict=True) if k == e] for e in range(len(episodes))]
    assert sorted(found, key=repr) == sorted(expected, key=repr)
    assert (log.summary.episodes, log.summary.unusable_rows) == (len(episodes), 0)


def test_rows_are_ordered_by_date_within_each_patient(read):
    text = "patient,date,s,a,r,done / 1,2024-02-01,q,0,2,1 / 2,2024-01-05,x,0,3,1 / 1,2024-01-09,p,0,1,0"
    assert moves(read(text)) == [("p", "0", 1, "q"), ("q", "0", 2, None), ("x", "0", 3, None)]
    with pytest.raises(ValueError, match=r"line 2, column 'date'.*2024-01-31"):
        read(text.replace("2024-02-01", "01/02/2024"))


def test_transitions_do_not_depend_on_their_dates(read):
    assert moves(read("episode,date,s,a,r,sp,done / 1,01/02/2024,p,0,1,q,1")) == [("p", "0", 1, None)]


def test_a_row_id_is_not_an_episode_but_a_patient_is(read):
    assert moves(read("patient,s,a,r,done / 1,p,0,1,0 / 2,q,0,2,1")) == [("q", "0", 2, None)]
    assert moves(read("id,s,a,r,done / 1,p,0,1,0 / 2,q,0,2,1")) == [("p", "0", 1, "q"), ("q", "0", 2, None)]


def test_rows_are_not_joined_across_missing_steps(read):
    log = read("episode,step,s,a,r,done / 1,0,p,0,1,0 / 1,1,q,0,2,0 / 1,3,x,0,4,1")
    assert moves(log) == [("p", "0", 1, "q"), ("x", "0", 4, None)]
    assert (log.summary.unusable_rows, log.summary.episodes) == (1, 1)


def test_shuffled_transitions_have_no_episodes(read):
    assert read("s,a,r,sp,done / p,0,1,q,0 / p,0,1,q,0 / q,0,1,q,1").episode is None


def test_several_columns_can_make_one_label(read):
    text = "x,y,a,r,next_x,next_y,done / 1,2,0,0,1,3,0 / 1,3,0,1,,,1"
    assert moves(read(text, states_are="labels")) == [("1|2", "0", 0, "1|3"), ("1|3", "0", 1, None)]
    assert read(text).state.tolist() == [[1, 2], [1, 3]]


def test_vectors_printed_as_text_are_features(read):
    log = read('s,a,r,sp,done / "[0.5, -1.25]",0,0,[ 1.5  2e-3],0 / "[1.5, 0.002]",0,0,[3. 4.],0')
    assert (log.state.tolist(), log.next_state.tolist()) == ([[0.5, -1.25], [1.5, 0.002]], [[1.5, 0.002], [3, 4]])


def test_options_name_unusual_columns(read):
    names = {"state": "here", "action": "move", "reward": "Profit (€)", "next_state": "there", "done": "over"}
    assert moves(read("here,move,profit (€),there,over / p,go,3,q,no", **names)) == [("p", "go", 3, "q")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s,a,r,destination,done / 1,0,0,2,0 / 3,0,0,1,0 / 2,0,0,3,1", "'destination' looks like a column of states"),
        ("prev_state,a,r,state,done / 1,0,0,2,0 / 2,0,0,3,1", "'prev_state' looks like a column of states"),
        ("s1,a,r,s2,done / 1,0,0,2,0 / 2,0,0,3,1", "or a state and its next state"),
        ("s,a,r,sp,over / 1,0,0,1,false / 1,0,0,1,true", "done='over'"),
        ("s,a,reward,Reward,sp / 1,0,0,1,1", "could be the reward column"),
        ("s,a,r,r,sp / 1,0,0,1,1", "could be the reward column"),
        ("s,a,r,sp,done / 1,0,0,1,maybe", "line 2, column 'done'"),
        ("s,a,r,sp,done / 1,0,0,1,0 / 1,0,0,1", "line 3, column 'done': the cell is blank"),
        ("s,a,r,sp,done / 1,0,0,,0", "line 2, column 'sp'"),
        ("s,a,r,sp,done / ,0,0,1,0", "line 2, column 's'"),
        ("s,a,r,sp,done / 1,,0,1,0", "line 2, column 'a'"),
        ("episode,s,a,r,done / 1,p,0,0,0 / 1,q,,,0 / 1,p,0,0,1", "line 3, column 'a'"),
        ("episode,s,a,r,done / 1,p,0,,0 / 1,q,0,1,1", "line 2, column 'r'"),
        ("episode,step,s,a,r,done / 1,0,p,0,0,0 / 1,0,q,0,0,1", "line 3, column 'step'.*twice"),
        ("episode,s,a,r,sp / 1,p,0,0,p", "episode_ends"),
        ("s0,s1,a,r,sp0 / 1,1,0,0,1", "as many columns"),
        ("s,a,r,sp / " + " / ".join(f"0,{k / 7},0,0" for k in range(200)), "continuous"),
        ("1,0,5,2 / 2,0,1,1", "header"),
        ("s,a,r,sp", "no rows"),
        ("time,s,a,r,done / 0.7,p,0,0,0 / 0.2,q,0,0,0 / 0.3,p,0,0,1", "step='time'.*ignore='time'"),
        ("user,steps,s,a,r,done / 1,900,p,0,0,0 / 1,20,q,0,0,0 / 1,300,p,0,0,1", "ignore='steps'"),
        ("size,hue,a,r,next_size,next_hue / big,red,0,0,big,red", "states_are='labels'"),
    ],
    ids=lambda value: value[:40],
)
def test_what_cannot_be_told_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_log_stands_wherever_a_dataset_does(read):
    log = read("episode,s,a,r,sp,done" + "".join(f" / {k},A,go,0,B,0 / {k},B,go,1,end,1" for k in range(300)))
    assert jfqi.monte_carlo(log, 0.5).v[:2].tolist() == pytest.approx([0.5, 1])
    found = jfqi.certify(log, 0.5, reward_range=(0, 1))
    assert 0 < found.lower <= 0.5 <= found.upper < 2
    F = np.array([[[0.0], [0], [0]], [[0.5], [1], [0]]])
    assert jax.jit(lambda data: jfqi.fqi(F, data, 0.5, 3).path)(log).tolist() == [1, 1, 1]
    assert jax.tree.map(lambda leaf: leaf, log).states == ("A", "B", "end")
