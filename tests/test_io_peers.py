"""Other libraries' own objects and files. Those of the `peers` extra are skipped without it."""

import re

import numpy as np
import pytest

import jfqi

pytestmark = pytest.mark.filterwarnings("ignore")


def follow_the_pointer(path, **modules):
    with pytest.raises(jfqi.InputError, match="Read it in Python with") as error:
        jfqi.read_log(path)
    return eval(re.search(r"with (jfqi.*)\.$", str(error.value))[1], {"jfqi": jfqi, **modules})


def test_minari_dict_observations_and_its_file(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from gymnasium.spaces import Box, Dict, Discrete
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen = {"x": np.float32([[1], [2]]), "v": np.float32([[10, 11], [20, 21]])}
    step = {"actions": [0], "rewards": [1.0], "terminations": [False], "truncations": [True]}
    episodes = [EpisodeBuffer(observations=order, **step) for order in (seen, dict(reversed(seen.items())))]
    space = Dict(x=Box(0, 99, (1,)), v=Box(0, 99, (2,)))
    dataset = minari.create_dataset_from_buffers("a-v0", episodes, observation_space=space, action_space=Discrete(1))
    (file,) = tmp_path.rglob("*.hdf5")
    for log in jfqi.from_minari(dataset), jfqi.from_minari(episodes), follow_the_pointer(file, minari=minari):
        assert log.features == ("state.v[0]", "state.v[1]", "state.x[0]")
        assert log.next_state.tolist() == [[20, 21, 2]] * 2
    with pytest.raises(jfqi.InputError, match="differ in the names"):
        jfqi.from_minari([episodes[0], EpisodeBuffer(observations={"p": seen["v"], "q": seen["x"]}, **step)])


@pytest.mark.parametrize("in_two_parts", [False, True])
def test_a_d3rlpy_dataset_and_its_dump_give_its_own_transitions(tmp_path, in_two_parts):
    d3rlpy = pytest.importorskip("d3rlpy")
    seen = np.random.default_rng(0).random((7, 3), np.float32)
    terminals, timeouts = np.isin(range(7), (1, 6)), np.isin(range(7), 4)
    observations = [seen[:, :1], seen[:, 1:]] if in_two_parts else seen
    dataset = d3rlpy.dataset.MDPDataset(observations, np.arange(7) % 2, np.arange(7.0), terminals, timeouts)
    with (tmp_path / "dump.h5").open("w+b") as file:
        dataset.dump(file)
    theirs = [dataset.transition_picker(*dataset.buffer[k]) for k in range(dataset.transition_count)]
    for log in jfqi.from_d3rlpy(dataset), follow_the_pointer(tmp_path / "dump.h5", d3rlpy=d3rlpy):
        assert len(log) == len(theirs) == 6
        for k, step in enumerate(theirs):
            assert (log.action[k], log.reward[k], log.done[k]) == (step.action[0], step.reward[0], step.terminal)
            assert np.array_equal(log.state[k], np.hstack(step.observation))
            assert step.terminal or np.array_equal(log.next_state[k], np.hstack(step.next_observation))


def test_what_a_mushroom_core_collects():
    pytest.importorskip("mushroom_rl.environments")
    from mushroom_rl.algorithms.value import QLearning
    from mushroom_rl.core import Core
    from mushroom_rl.environments import GridWorld
    from mushroom_rl.policy import EpsGreedy
    from mushroom_rl.utils.parameters import Parameter

    np.random.seed(0)
    world = GridWorld(height=2, width=2, goal=(1, 1))
    agent = QLearning(world.info, EpsGreedy(Parameter(1.0)), Parameter(0.1))
    log = jfqi.from_mushroom(Core(agent, world).evaluate(n_episodes=50, quiet=True))
    assert log.summary.episodes == 50
    assert jfqi.fqi(jfqi.regressors.Table(), log, 0.5, 100).q.max(1)[:3].tolist() == [5, 10, 10]
