"""Runs the core with every annotation checked, shapes included. The hook must come before jfqi's first import."""

import beartype
import jax
import jaxtyping
import numpy as np

checked = beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))


def main():
    modules = ["jfqi._search", "jfqi._grid", "jfqi._base.operators", "jfqi._model.bellman", "jfqi.definitions"]
    with jaxtyping.install_import_hook(modules, "__main__.checked"):
        import jfqi
    mdp = jfqi.problems.random_sparse(jax.random.key(0), 7, 3)
    data = jfqi.sample(jax.random.key(0), mdp, 500)
    F = np.random.default_rng(0).random((1000, 7, 3), np.float32)
    for members in (F[:5], jfqi.GridClass(np.arange(2.0), np.arange(7) // 4, 3, num_groups=2)):
        jfqi.empirical_update(members, members, data, 0.9)
        jfqi.empirical_loss(members, F[:2], data, 0.9)
        jfqi.check_closure(members, mdp)
        jfqi.fqi(members, data, 0.9, 5)
    from tests.routes import route

    with route("both"):
        jfqi.empirical_update(F, F, data, 0.9)
    jfqi.definitions.fqi(F, data, 0.9, 3)
    jfqi.definitions.check_closure(F, mdp)
    try:
        jfqi.definitions.state_values(F[0], mdp.allowed[1:])
    except jaxtyping.TypeCheckError:
        return
    raise AssertionError("The shapes are not being checked.")


if __name__ == "__main__":
    main()
