"""Run by test_parts.py in fresh processes, since the number of devices is fixed when JAX starts.

Arguments: devices for this process, then optionally the coordinator's port and this process's rank of two.
"""

import re
import sys

import jax
import numpy as np

import jfqi
from tests import oracles
from tests.instances import random_mdp
from tests.routes import route


def main(devices, port=None, rank=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate",
            initialization_timeout=120,
        )  # fmt: skip
    mesh = jax.make_mesh((2, jax.device_count() // 2), ("hosts", "chips"))
    mdp, rng = random_mdp(0, 7, 3, endings=True), np.random.default_rng(0)
    data = jfqi.sample(jax.random.key(0), mdp, 300)
    # Thirty distinct members, each with twins on other devices; 203 divides by nothing in the mesh.
    F = (jfqi.solve(mdp).q + rng.normal(size=(30, 7, 3)))[rng.integers(30, size=203)].astype(np.float32)
    sharded, losses = jfqi.shard(F, mesh), oracles.losses(F, F, data, 0.9)
    expected = losses.argmin(1)
    equal = np.testing.assert_array_equal

    with route("both"):
        equal(jfqi.empirical_update(sharded, sharded, data, 0.9).index, expected)
    equal(jfqi.empirical_update(sharded, F[5], data, 0.9).index, expected[5])
    np.testing.assert_allclose(jfqi.empirical_loss(sharded, F[5], data, 0.9), losses[5])
    equal(jfqi.check_closure(sharded, mdp).nearest, oracles.distances(F, F, mdp).argmin(1))
    if port:
        return

    equal(jfqi.fqi(sharded, data, 0.9, 6).path, jfqi.fqi(F, data, 0.9, 6).path)
    placed = jax.device_put(F[:200], jax.NamedSharding(mesh, jax.P(("hosts", "chips"))))
    equal(jfqi.empirical_update(placed, placed, data, 0.9).index, losses[:200, :200].argmin(1))
    with jax.set_mesh(mesh):
        equal(jfqi.empirical_update(placed, F[5], data, 0.9).index, losses[5, :200].argmin())
    chain = jfqi.problems.chain(10)
    closed = oracles.orbit(chain, 11)
    assert jfqi.check_closure(jfqi.shard(closed, mesh), chain).closed
    assert jfqi.check_closure(jfqi.shard(closed[:-1], mesh), chain).missing == 9

    compiled = jax.jit(lambda F: jfqi.empirical_update(F, F, data, 0.9, batch_size=8).index).lower(sharded).compile()
    equal(compiled(sharded), expected)
    shapes = set(re.findall(r"f(?:32|64)\[([\d,]+)\]", compiled.as_text()))
    assert "26,7,3" in shapes
    assert not [shape for shape in shapes if re.search(r"\b20[38],|,20[38]\b", shape)]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
