"""The same log in every format, as people save it, and from other libraries."""

import gzip
import pickle
import warnings

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jfqi
from jfqi._io import from_d3rlpy, from_frame, from_minari, from_mushroom
from tests.test_io_logs import moves

CLEAN = "state,action,reward,next_state,done\ncafé,left,1.5,New York,false\nNew York,right,-1234.25,end,true\n"
EXPECTED = [("café", "left", 1.5, "New York"), ("New York", "right", -1234.25, None)]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-1234.25", '"-1234,25"'),
    "spaced thousands": EUROPEAN.replace("1234", "1\xa0234"),
    "minus sign": CLEAN.replace("-", "−"),
    "title": 'Export, 5" wide\nreward,total\n\n' + CLEAN,
    "Excel's hint": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("false\n", "false\n\n  \n") + ",,,,\n\n",
    "closing separators": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces and quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "letter case": CLEAN.replace("state,action,reward,next_state", "State,ACTION,Reward,Next State").replace(
        "true", "TRUE"
    ),
}


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_variants_give_the_same_log(tmp_path, name):
    assert moves(jfqi.read_log(saved(tmp_path / "log[1].CSV", VARIANTS[name]))) == EXPECTED


def test_accents_typed_two_ways_are_one_label(tmp_path):
    log = jfqi.read_log(saved(tmp_path / "log.csv", "s,a,r,sp\ncaf\xe9,0,1,cafe\u0301\n"))
    assert (log.states, log.summary.endings) == (("caf\xe9",), 0)


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        ("1,234", ",", 1.234),
        ("1,234", ".", 1234),
        ("1.234", ",", 1234),
        ("1.234", ".", 1.234),
        ("1.234,5", ",", 1234.5),
    ],
)
def test_an_unclear_decimal_mark_needs_the_users_word(tmp_path, cell, decimal, value):
    path = saved(tmp_path / "log.csv", f"s;a;r;sp\n0;0;5;0\n0;0;{cell};0\n")
    with pytest.raises(ValueError, match=r"line 3, column 'r'.*decimal="):
        jfqi.read_log(path)
    assert jfqi.read_log(path, decimal=decimal).reward.tolist() == [5, value]


def test_a_mark_that_contradicts_the_declared_one_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"line 2, column 'reward': found '1\.5'"):
        jfqi.read_log(saved(tmp_path / "log.csv", CLEAN), decimal=",")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(tmp_path, encoding):
    path = saved(tmp_path / "log.csv", CLEAN.encode(encoding))
    with pytest.raises(ValueError, match="encoding="):
        jfqi.read_log(path)
    assert moves(jfqi.read_log(path, encoding=encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", CLEAN.replace("-1234.25", "-1234,25"), "line 3 has 6 fields"),
        ("log.csv", CLEAN.replace("1.5", "1,5"), "line 2 has 6 fields"),
        ("log.csv", CLEAN.replace("right", '"right'), "line 3 has a stray quotation mark"),
        ("log.csv", "", "is empty"),
        ("log.docx", "PK", "suffix"),
        ("log.jsonl", '{"s": 0}\n\n{"s": NaN}\n', "line 3"),
        ("log.jsonl", '\n{"s": 0, "a": 0, "r": null, "sp": 0}\n', "line 2, column 'r'"),
        ("log.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot be read as CSV"),
        *[(f"log.{suffix}", CLEAN, "cannot be read as") for suffix in ("parquet", "arrow", "npz", "h5", "xlsx", "mat")],
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        jfqi.read_log(saved(tmp_path / name, content))


def test_a_path_names_one_local_file(tmp_path):
    saved(tmp_path / "log.csv", CLEAN)
    with pytest.raises(FileNotFoundError, match="patterns are not expanded"):
        jfqi.read_log(tmp_path / "*.csv")
    with pytest.raises(ValueError, match="not a regular file"):
        jfqi.read_log(tmp_path)


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array


WRITERS = {
    "log.tsv": lambda frame, path: frame.write_csv(path, separator="\t"),
    "log.csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode())),
    "log.parquet": pl.DataFrame.write_parquet,
    "log.feather": lambda frame, path: frame.to_pandas().astype({"action": "category"}).to_feather(path),
    "log.arrows": pl.DataFrame.write_ipc_stream,
    "log.jsonl": pl.DataFrame.write_ndjson,
    "log.npz": lambda frame, path: np.savez(path, **frame.to_dict(as_series=False)),
    "log.hdf5": lambda frame, path: write_hdf5(path, frame.to_dict(as_series=False)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_log(tmp_path, name):
    WRITERS[name](pl.read_csv(CLEAN.encode()), tmp_path / name)
    assert moves(jfqi.read_log(tmp_path / name)) == EXPECTED


@pytest.mark.parametrize("convert", [lambda f: f, pl.DataFrame.lazy, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
def test_every_frame_gives_the_same_log(convert):
    assert moves(from_frame(convert(pl.read_csv(CLEAN.encode())))) == EXPECTED


def test_a_pandas_frame_may_have_a_named_index_vectors_and_missing_values():
    columns = {"episode": [5, 5, 6], "obs": list(np.eye(3)), "a": [0, 1, 0], "r": [1, 2, 3], "done": [0, 1, 1]}
    log = from_frame(pd.DataFrame(columns).set_index("episode"))
    assert (log.next_state[0].tolist(), log.episode.tolist(), log.actions) == ([0, 1, 0], [0, 0, 1], (0, 1))
    log = from_frame(pd.DataFrame({"s": [2**60 + 1, 2], "a": "go", "r": 1, "sp": [2, None]}))
    assert moves(log) == [(2**60 + 1, "go", 1, 2), (2, "go", 1, None)]


def test_json_values_of_mixed_types_are_not_rounded_or_lost(tmp_path):
    lines = ['{"s": 1, "a": 0, "r": 1, "sp": 1, "done": 0}'] * 200 + [
        '{"s": 1, "a": 0, "r": 0.5, "sp": "end", "done": 1}'
    ]
    log = jfqi.read_log(saved(tmp_path / "log.jsonl", "\n".join(lines)))
    assert moves(log)[-2:] == [("1", 0, 1, "1"), ("1", 0, 0.5, None)]


OBSERVATIONS = np.arange(8, dtype=np.float32).reshape(4, 2) / 3
D4RL = {
    "observations": OBSERVATIONS,
    "actions": np.array([[0], [2], [2], [0]]),
    "rewards": np.arange(4.0),
    "terminals": np.array([0, 0, 0, 1.0]),
    "timeouts": np.array([False, True, False, False]),
}


def assert_d4rl(log):
    np.testing.assert_array_equal(log.state, OBSERVATIONS[[0, 2, 3]], strict=True)
    np.testing.assert_array_equal(log.next_state[:2], OBSERVATIONS[[1, 3]])
    assert (log.done.tolist(), log.actions, log.summary.unusable_rows) == ([False, False, True], (0, 2), 1)


def test_d4rl_and_d3rlpy_arrays(tmp_path):
    write_hdf5(tmp_path / "log.hdf5", D4RL | {"infos/goal": np.zeros(4), "metadata/algorithm": "none"})
    assert_d4rl(jfqi.read_log(tmp_path / "log.hdf5"))
    assert_d4rl(from_d3rlpy(**D4RL))
    write_hdf5(tmp_path / "log.hdf5", D4RL | {"next_observations": OBSERVATIONS + 1})
    log = jfqi.read_log(tmp_path / "log.hdf5")
    np.testing.assert_array_equal(log.next_state[:3], OBSERVATIONS[:3] + 1)
    assert log.done.tolist() == [False, False, False, True]


def test_hdf5_links_to_other_files_are_not_followed(tmp_path):
    write_hdf5(tmp_path / "other.h5", D4RL)
    write_hdf5(tmp_path / "log.h5", D4RL | {"rewards": h5py.ExternalLink("other.h5", "rewards")})
    with pytest.raises(ValueError, match="'rewards' is not an array that is stored in this file"):
        jfqi.read_log(tmp_path / "log.h5")


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    np.savez(tmp_path / "log.npz", **D4RL, infos=np.array([{}] * 4))
    np.savez(tmp_path / "flags.npz", **D4RL | {"timeouts": D4RL["timeouts"].astype(object)})
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    log = jfqi.read_log(tmp_path / "log.npz")
    assert_d4rl(log)
    assert log.summary.unused_columns == ("infos",)
    with pytest.raises(ValueError, match=r"'timeouts'.*pickled"):
        jfqi.read_log(tmp_path / "flags.npz")


def test_an_array_of_another_length_is_refused():
    with pytest.raises(ValueError, match=r"'timeouts' has shape \(3,\)"):
        from_d3rlpy(**D4RL | {"timeouts": [0, 1, 0]})


def test_episode_starts_part_episodes_and_returns_include_unusable_rows(tmp_path):
    arrays = {"obs": OBSERVATIONS, "actions": D4RL["actions"], "rewards": np.ones(4), "episode_returns": [3, 1]}
    np.savez(tmp_path / "log.npz", **arrays, episode_starts=[True, False, False, True])
    log = jfqi.read_log(tmp_path / "log.npz", time_limit=3)
    assert (log.summary.episodes, log.summary.mean_return, log.done.tolist()) == (2, 2, [False, False, True])


def test_mushroom_tuples_tell_absorbing_from_last():
    rows = [(0, 1, 1.0, 1, False, False), (1, 0, 2.0, 1, False, True), (0, 0, 3.0, 2, True, True)]
    log = from_mushroom([(np.array([s]), np.array([a]), r, np.array([t]), *ends) for s, a, r, t, *ends in rows])
    assert moves(log) == [(0, 1, 1, 1), (1, 0, 2, 1), (0, 0, 3, None)]
    assert log.episode.tolist() == [0, 0, 1]


def test_a_minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with warnings.catch_warnings(action="ignore"):
        import gymnasium
        import minari
        from minari.data_collector import EpisodeBuffer

        fields = ("observations", "actions", "rewards", "terminations", "truncations")
        episodes = [
            ([0, 1, 3], [1, 0], [1.0, 2.0], [False, True], [False, False]),
            ([0, 1], [0], [3.0], [False], [True]),
        ]
        dataset = minari.create_dataset_from_buffers(
            "walk-v0",
            [EpisodeBuffer(**dict(zip(fields, episode, strict=True))) for episode in episodes],
            observation_space=gymnasium.spaces.Discrete(4),
            action_space=gymnasium.spaces.Discrete(2),
        )
    log = from_minari(dataset)
    assert moves(log) == [(0, 1, 1, 1), (1, 0, 2, None), (0, 0, 3, 1)]
    assert log.episode.tolist() == [0, 0, 1]
