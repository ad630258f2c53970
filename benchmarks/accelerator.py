"""The whole FQI map on an accelerator, beside a chunked PyTorch search. It also runs, smaller, on a CPU.

It needs only JAX, chex, optax, NumPy, SciPy and PyTorch, and skips a size once 6 minutes have passed.
"""

import os
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

import jfqi
from benchmarks.cases import Model, instance, wrong_shares
from benchmarks.harness import QUICK, measure, table


def ceilings(large):
    size, row = 8192 if large else 1024, table(f"Ceilings of {jax.devices()[0].device_kind}", "operation", "rate")
    block = jnp.ones(16 * size * size, jnp.float32)
    copy = jax.jit(lambda x: x + 1)
    row("copy", f"{2 * block.nbytes / measure(lambda: copy(block)).best / 1e9:.0f} GB/s")
    rates = {}
    for name, dtype, precision in [("float32", "float32", "highest"), ("default float32", "float32", "default"),
                                   ("float16", "float16", "default")]:  # fmt: skip
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        product = jax.jit(lambda x, p=precision: jnp.dot(x, x, precision=p, preferred_element_type=jnp.float32))
        rates[name] = 2 * size**3 / measure(lambda f=product, x=matrix: f(x)).best
        row(f"{name} product", f"{rates[name] / 1e12:.3g} TFLOP/s")
    return max(rates.values())


def torch_search(F, data, gamma, tf32):
    """Counts, centres, and searches in chunks of 2^30 scores. F is a tensor that is already on the device."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = tf32
    model, flat = Model.counted(data, F.shape[1:], gamma), F.flatten(1)
    centre = F[:: max(len(F) // 15, 1)].median(0).values
    root = np.sqrt(model.rho)
    residual = root * (model.backup(centre.cpu().numpy()) - centre.cpu().numpy().ravel())
    root, residual, P = (
        torch.tensor(x, dtype=F.dtype, device=F.device) for x in (root, residual, gamma * model.P.toarray().T * root)
    )
    members = (flat - centre.flatten()) * root
    backups = torch.addmm(residual, F.amax(2) - centre.amax(1), P)
    half_norms = members.square().sum(1) / -2
    chunks = backups.split(max((2**30 if F.is_cuda else 2**23) // len(F), 1))
    return torch.cat([torch.addmm(half_norms, chunk, members.T).argmax(1) for chunk in chunks]).cpu().numpy()


def contest(kind, N, rate):
    import torch

    mdp, F, data = instance(kind, N, 64, 4)
    resident, tensor = jax.device_put(F), torch.from_numpy(F).to("cuda" if torch.cuda.is_available() else "cpu")
    ours = measure(lambda: jfqi.empirical_update(resident, resident, data, mdp.gamma).index, budget=10)
    peers = [measure(lambda t=tf32: torch_search(tensor, data, float(mdp.gamma), t), 1) for tf32 in (False, True)]
    torch.cuda.empty_cache()
    answers = (timing.result for timing in (ours, *peers))
    wrong = wrong_shares(Model.counted(data, (64, 4), mdp.gamma), F, *answers)
    assert wrong[0] == 0, "jfqi missed the definition's argmin"
    times = (ours.best, ours.first, 2 * N * N * 64 / rate, peers[0].best, peers[1].best)
    return kind, N, *times, min(peer.best for peer in peers) / ours.best, " / ".join(f"{w:.0%}" for w in wrong)


def main():
    start, large = time.monotonic(), jax.default_backend() != "cpu" and not QUICK
    rate = ceilings(large)
    columns = ("jfqi s", "first call s", "floor s", "PyTorch float32 s", "PyTorch TF32 s", "ratio")
    row = table("The map at S = 64, A = 4", "class", "N", *columns, "wrong: jfqi / float32 / TF32")
    small, largest = (2**16, 2**20) if large else (2**10, 2**12)
    for kind, N in [("random", small), ("random", largest), ("orbit", small), ("duplicates", small)]:
        row(*(contest(kind, N, rate) if time.monotonic() - start < 360 else (kind, N, "out of time")))


if __name__ == "__main__":
    main()
