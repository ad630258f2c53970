"""The whole FQI map and the closure check, from rows and class to indices, beside BLAS, faiss and a k-d tree.

Name sections to run only those, and pass `--seed=K` to draw other shapes.
"""

import sys
import time
from statistics import geometric_mean

import jax
import numpy as np

import jfqi
from benchmarks import real_classes as build
from benchmarks.cases import (
    Model,
    blas_search,
    centred_vectors,
    faiss_search,
    instance,
    rows_search,
    tree_search,
    wrong_shares,
)
from benchmarks.harness import QUICK, in_fresh_process, measure, once, peak_gigabytes, product_rate, table

SEED = next((int(word.removeprefix("--seed=")) for word in sys.argv if word.startswith("--seed=")), 2027)
SHRINK = 16 if QUICK else 1
SMALL = (48, 4)
SHAPES = [(8192, 256, 8), (32768, 64, 4), (4096, 716, 25)]
OTHER_SHAPES = [(20000, 100, 1), (20000, 50, 2), (50000, 16, 4), (12000, 500, 6), (20000, 30, 16), (10000, 40, 64)]
HARD_KINDS = ["orbit", "duplicates", "lattice", "scales"]
SEARCHES = {"BLAS": blas_search, "faiss": faiss_search, "k-d tree": tree_search}
# A title, a builder, and its arguments. The last of them sets the size.
REAL = [
    ("Linear, 2 weights", build.linear, SMALL, 2, 65536),
    ("Linear, 4 weights", build.linear, SMALL, 4, 65536),
    ("Linear, 10 weights", build.linear, SMALL, 10, 59049),
    ("Linear, 12 weights", build.linear, "FrozenLake", 12, 4096),
    ("Smooth, 2 weights", build.smooth, "FrozenLake", 2, 65536),
    ("Smooth, 4 weights", build.smooth, "FrozenLake", 4, 65536),
    ("Smooth, 8 weights", build.smooth, "FrozenLake", 8, 65536),
    ("Smooth, 3 weights", build.smooth, "Taxi", 3, 20000),
    ("Smooth, 3 weights", build.smooth, "ICU-Sepsis", 3, 4096),
    ("Family of models", build.family, SMALL, 30000),
    ("Family of models", build.family, "FrozenLake", 30000),
    ("Closed", build.closed, SMALL, 150),
    ("Closed", build.closed, "Taxi", 60),
    ("A grid's stack", build.grid, "FrozenLake", 2, 65536),
]
FEW_MEMBERS = [("Networks", build.networks, 1500, 200), ("Noisy iterates", build.iterates, (50000, 4), 200)]


def likely_fastest(model, F):
    """The peer that promises the least time, judged from two samples of the targets."""
    members, backups = centred_vectors(model, F, np.float32)
    promised = {}
    for name, search in SEARCHES.items():
        step = max(len(F) // 2048, 1)
        fixed = measure(lambda search=search: search(members, backups[:1]), 1)
        if fixed.result is not None:
            sampled, _ = once(lambda search=search, step=step: search(members, np.ascontiguousarray(backups[::step])))
            promised[name] = fixed.best + (sampled - fixed.best) * step
    return min(promised, key=promised.get)


def contest(job, seed, title, builder, *arguments):
    """One row of a table. The members come in random order."""
    mdp, F, data, gamma = builder(*arguments[:-1], max(arguments[-1] // SHRINK, 2), seed=seed)
    F = F[np.random.default_rng(seed).permutation(len(F))]
    with jax.enable_x64():
        resident = jax.device_put(F)

    def run():
        if job == "map":
            return jfqi.empirical_update(resident, resident, data, gamma).index
        # A copy of the model has no packed matrices yet, so packing is timed too.
        return jfqi.check_closure(resident, jax.tree.map(lambda leaf: leaf, mdp)).nearest

    def model():
        return Model.counted(data, F.shape[1:], gamma) if job == "map" else Model.true(mdp)

    ours = measure(run)
    peak = peak_gigabytes()
    name = likely_fastest(model(), F)
    peers = {name: lambda: SEARCHES[name](*centred_vectors(model(), F, np.float32))}
    if len(F) < F.shape[1] / 10 and job == "map":
        peers["NumPy on rows"] = lambda: rows_search(F, data, gamma)
    timings = {name: measure(peer, 1) for name, peer in peers.items()}
    fastest = min(timings, key=lambda name: timings[name].best)
    theirs = timings[fastest]
    # A shared machine has slow spells, so the two take turns. The pause lets BLAS's threads go to sleep.
    for _ in range(0 if QUICK else 2):
        theirs.best = min(theirs.best, once(peers[fastest])[0])
        time.sleep(0.3)
        ours.best = min(ours.best, once(run)[0])
    wrong = wrong_shares(model(), F, ours.result, theirs.result)
    assert wrong[0] == 0, "jfqi missed the definition's argmin"
    title += f", {arguments[0]}" * isinstance(arguments[0], str) + ": closure" * (job == "closure")
    shape = ", ".join(f"{size:,}" for size in F.shape)
    peer = f"{theirs.best:.3g}, {fastest}"
    return title, shape, ours.best, peer, theirs.best / ours.best, f"{wrong[1]:.0%}", ours.first, peak


def contests(title, cases, job="map", seed=0):
    row = table(title, "class", "N, S, A", "jfqi s", "peer s", "ratio", "peer wrong", "first call s", "peak GB")
    ratios = []
    for case in cases:
        cells = in_fresh_process(contest, job, seed, *case)
        ratios.append(cells[4])
        row(*cells)
    print(f"\nGeometric mean of the ratios: {geometric_mean(ratios):.3g}")


def real_classes():
    contests("Classes that people build", REAL)


def closures():
    contests("Their closure checks", [REAL[place] for place in (1, 5, 7, 9, 11)] + clouds(SHAPES[:2]), "closure")


def few_members():
    contests("Few members on many states", FEW_MEMBERS)


def clouds(shapes):
    return [("Gaussian", build.synthetic, (S, A), "random", N) for N, S, A in shapes]


def gaussian():
    rate = product_rate() / 1e9
    contests(f"Gaussian clouds (float32 products run at {rate:.0f} GFLOP/s)", clouds(SHAPES + OTHER_SHAPES))


def hard_classes():
    contests("Hard classes", [(kind.capitalize(), build.synthetic, (64, 4), kind, 16384) for kind in HARD_KINDS])


def drawn():
    """Models, sizes and kinds of class that nobody chose."""
    rng = np.random.default_rng(SEED)

    def shape():
        S = int(np.exp(rng.uniform(np.log(16), np.log(500))))
        A = int(rng.integers(4, 13))
        return int(min(rng.uniform(2e7, 5e7) / (S * A), rng.uniform(2e4, 8e4))), S, A

    structured = []
    for builder in (build.linear, build.smooth, build.linear, build.smooth, build.family, build.family):
        N, S, A = shape()
        weights = [] if builder is build.family else [int(rng.integers(2, 9))]
        title = builder.__name__.title() + "".join(f", {count} weights" for count in weights)
        structured.append((title, builder, (S, A), *weights, N))
    contests(f"Structured classes drawn from seed {SEED}", structured, seed=SEED)
    contests(f"Gaussian clouds drawn from seed {SEED}", clouds([shape() for _ in range(4)]), seed=SEED)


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


def _large(builder, weights, members):
    _, F, data, gamma = builder(SMALL, weights, members)
    resident = jax.device_put(F)
    ours = measure(lambda: jfqi.empirical_update(resident, resident, data, gamma).index, repeats=2)
    assert wrong_shares(Model.counted(data, SMALL, gamma), F, ours.result, targets=8) == 0
    return f"{builder.__name__}, {weights} weights", f"{len(F):,}", ours.best, ours.first, peak_gigabytes()


def growth():
    row = table("Growth with the number of members, at S = 48 and A = 4", "class", "N", "s", "first call s", "peak GB")
    for builder, weights in [(build.linear, 4), (build.smooth, 4), (build.linear, 10)]:
        for members in (2**20 // 10, 2**20):
            row(*in_fresh_process(_large, builder, weights, members // SHRINK**2))


if __name__ == "__main__":
    sections = [real_classes, closures, few_members, gaussian, hard_classes, drawn, growth, one_target]
    for section in [section for section in sections if section.__name__ in sys.argv] or sections:
        section()
