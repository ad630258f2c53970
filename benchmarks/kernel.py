"""The whole FQI map and the closure check, from rows and class to indices, beside faiss and NumPy's BLAS."""

import sys
import time

import jax
import numpy as np

import jfqi
from benchmarks.cases import Model, blas_search, centred_vectors, faiss_search, instance, wrong_shares
from benchmarks.harness import QUICK, in_fresh_process, measure, once, peak_gigabytes, product_rate, table

SHAPES = [(8192, 256, 8), (32768, 64, 4), (4096, 716, 25)]
OTHER_SHAPES = [(20000, 100, 1), (20000, 50, 2), (50000, 16, 4), (12000, 500, 6), (20000, 30, 16), (10000, 40, 64)]
HARD_KINDS = ["orbit", "shuffled orbit", "duplicates", "lattice", "scales"]


def contest(job, kind, shape, rate):
    N, S, A = (shape[0] // 16, *shape[1:]) if QUICK else shape
    mdp, F, data = instance(kind, N, S, A)
    resident = jax.device_put(F)

    def run():
        if job == "map":
            return jfqi.empirical_update(resident, resident, data, mdp.gamma).index
        # A copy of the model has no packed matrices yet, so packing is timed too.
        return jfqi.check_closure(resident, jax.tree.map(lambda leaf: leaf, mdp)).nearest

    ours, peak = measure(run), peak_gigabytes()

    def model():
        return Model.counted(data, (S, A), mdp.gamma) if job == "map" else Model.true(mdp)

    # Float32 peers get the hard classes wrong, so there the peer works in float64.
    peers = {"BLAS": (blas_search, np.float32), "faiss": (faiss_search, np.float32)}
    peers = peers if kind == "random" else {"BLAS float64": (blas_search, np.float64)}
    timings = {
        name: measure(lambda search=search, dtype=dtype: search(*centred_vectors(model(), F, dtype)), 2, budget=3)
        for name, (search, dtype) in peers.items()
    }
    name = min(timings, key=lambda name: timings[name].best)
    # A shared machine has slow spells, so the two finalists take turns. The pause lets BLAS's threads go to sleep.
    search, dtype = peers[name]
    for _ in range(0 if QUICK else 3):
        timings[name].best = min(timings[name].best, once(lambda: search(*centred_vectors(model(), F, dtype)))[0])
        time.sleep(0.5)
        ours.best = min(ours.best, once(run)[0])
    wrong = wrong_shares(model(), F, ours.result, *(timing.result for timing in timings.values()))
    assert wrong[0] == 0, "jfqi missed the definition's argmin"
    floor = f"{2 * N * N * S / rate / ours.best:.0%}" if kind == "random" else "-"
    others = ", ".join(f"{peer} {share:.0%}" for peer, share in zip(timings, wrong[1:], strict=True))
    peer = f"{timings[name].best:.3g} ({name})"
    ratio = timings[name].best / ours.best
    return job, kind, f"{N}, {S}, {A}", ours.best, peer, ratio, floor, ours.first, peak, f"jfqi 0%, {others}"


def contests(title, rows):
    rate = product_rate()
    columns = ("job", "class", "N, S, A", "jfqi s", "best peer s", "ratio", "of floor", "first call s", "peak GB")
    row = table(f"{title} (float32 products run at {rate / 1e9:.0f} GFLOP/s)", *columns, "wrong indices")
    for job, kind, shape in rows:
        row(*in_fresh_process(contest, job, kind, shape, rate))


def main_shapes():
    contests("Random classes", [(job, "random", shape) for shape in SHAPES for job in ("map", "closure")])


def hard_classes():
    contests("Hard classes", [(job, kind, (16384, 64, 4)) for kind in HARD_KINDS for job in ("map", "closure")])


def other_shapes():
    contests("Other shapes", [("map", "random", shape) for shape in OTHER_SHAPES])


def one_target():
    columns = ("N, S, A", "jfqi ms", "NumPy on counts ms", "ratio", "literal vmap s", "ratio")
    row = table("One target against all members, from 100,000 rows", *columns)
    for N, S, A in SHAPES:
        row(*_one_target(N // 16 if QUICK else N, S, A))


def _one_target(N, S, A):
    mdp, F, data = instance("random", N, S, A, rows=100_000)
    resident = jax.device_put(F)

    def on_counts():
        model = Model.counted(data, (S, A), mdp.gamma)
        errors = F.reshape(N, -1) - model.backup(F[1]).astype(np.float32)
        return (np.square(errors, out=errors) @ model.rho.astype(np.float32)).argmin()

    @jax.jit
    def literal(F, log):
        # All members at once would hold N × n errors.
        blocks = F.reshape(-1, 256, S, A)
        return jax.lax.map(lambda block: jfqi.definitions.empirical_loss(block, F[1], log, 0.99), blocks).argmin()

    ours = measure(lambda: jfqi.empirical_update(resident, F[1], data, mdp.gamma).index, repeats=15)
    slow, peer = measure(lambda: literal(resident, data), repeats=1), measure(on_counts, repeats=15)
    assert ours.result == peer.result == slow.result
    return f"{N}, {S}, {A}", 1e3 * ours.best, 1e3 * peer.best, peer.best / ours.best, slow.best, slow.best / ours.best


def _large():
    N = 5_000 if QUICK else 200_000
    mdp, F, data = instance("random", N, 32, 4, rows=1_000_000)
    seconds, update = once(lambda: jfqi.empirical_update(F, F, data, mdp.gamma))
    peak = peak_gigabytes()
    assert wrong_shares(Model.counted(data, (32, 4), mdp.gamma), F, update.index, targets=16) == 0
    return f"{N}, 32, 4", seconds, peak


def memory():
    table("A large map from 1,000,000 rows", "N, S, A", "first call s", "peak GB")(*in_fresh_process(_large))


if __name__ == "__main__":
    sections = [main_shapes, hard_classes, other_shapes, one_target, memory]
    for section in [section for section in sections if section.__name__ in sys.argv] or sections:
        section()
