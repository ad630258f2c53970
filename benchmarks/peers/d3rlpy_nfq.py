"""Gradient steps a second of d3rlpy's NFQ: `python d3rlpy_nfq.py LOG.npz STEPS OUT.npz`.

The loop is the core of its `fit`, without logging or checkpoints, after a warm-up and at its best thread count.
"""

import os
import sys
import time

import d3rlpy
import numpy as np
import torch

if __name__ == "__main__":
    path, steps, out = sys.argv[1:]
    log = dict(np.load(path))
    dataset = d3rlpy.dataset.MDPDataset(log["state"].astype(np.float32), log["action"], log["reward"], log["done"])
    encoder = d3rlpy.models.VectorEncoderFactory(hidden_units=[64, 64])
    nfq = d3rlpy.algos.NFQConfig(batch_size=256, gamma=0.95, encoder_factory=encoder).create()
    nfq.build_with_dataset(dataset)

    def rate(draw, count):
        start = time.perf_counter()
        for _ in range(count):
            nfq.update(draw())
        return count / (time.perf_counter() - start)

    batch, rates = dataset.sample_transition_batch(256), []
    rate(lambda: batch, 20)
    for threads in {1, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()}:
        torch.set_num_threads(threads)
        rates.append([rate(lambda: dataset.sample_transition_batch(256), int(steps)), rate(lambda: batch, int(steps))])
    whole, without_sampling = np.max(rates, 0)
    np.savez(out, rate=whole, rate_without_sampling=without_sampling)
