"""Compiles the kernel for an H100 on a machine that has none, and reads the result. `.ci/run` calls it.

It needs `pip install jax-cuda12-plugin nvidia-cuda-nvcc-cu12`.
"""

import os
import re

os.environ.update(JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", JAX_PLATFORMS="cpu")

import jax
import numpy as np
from jax.experimental import topologies

import jfqi
from jfqi._search import tuning

CARD = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.9.0"',
    "compile_time_toolkit_version": '"12.9.0"',
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}
TARGET = f"""
gpu_device_info {{ {" ".join(f"{key}: {value}" for key, value in CARD.items())} }}
platform_name: "CUDA"
device_description_str: {CARD["name"]}
runtime_version {{ major: 12 minor: 9 }}
dnn_version_info {{ major: 9 minor: 10 }}
"""


def main():
    device = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1").devices[0]
    tuning.hardware = lambda: tuning.Hardware(width=tuning.GPU_WIDTH, tensor_cores=True)
    mdp = jfqi.problems.random_sparse(jax.random.key(0), 64, 4, branching=8)
    counts = jfqi.count(jfqi.sample(jax.random.key(1), mdp, 10_000))
    F = jax.ShapeDtypeStruct((2**20, 64, 4), np.float32, sharding=jax.sharding.SingleDeviceSharding(device))
    jobs = {
        "map": lambda F: jfqi.empirical_update(F, F, counts, 0.9),
        "closure": lambda F: jfqi.check_closure(F, mdp),
        "fqi": lambda F: jfqi.fqi(F, counts, 0.9, 100).path,
    }
    for name, job in jobs.items():
        # The radix sort asks a real card for the size of its scratch memory.
        compiled = jax.jit(job).lower(F).compile({"xla_gpu_enable_cub_radix_sort": False})
        program = compiled.as_text()
        lines = program.splitlines()
        products = [line for line in lines if re.search(r" dot\(|__cublas", line)]
        waiting = [line for line in lines if " while(" in line and "known_trip_count" not in line]
        memory = compiled.memory_analysis().temp_size_in_bytes
        print(f"{name}: {len(products)} products, {len(waiting)} loops that wait, {memory / 1e9:.1f} GB of scratch")
        assert not [line for line in products if re.search(r"= \(?b?f16\[", line)], "sums in 16 bits"
        assert name == "fqi" or (products and "bf16[" in program), "the screen is not on the tensor cores"
        assert memory < 16e9


if __name__ == "__main__":
    main()
