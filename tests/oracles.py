"""Slow, obvious NumPy float64 versions of the definitions. They share no code with the package."""

import numpy as np


def dense(mdp):
    """P [S, A, S] without the mass that ends, and R [S, A]."""
    S, A = mdp.shape
    P, R = np.zeros((S * A, S)), np.zeros(S * A)
    o = mdp.outcomes
    np.add.at(P, (o.pair, o.next_state), o.probability * ~o.done)
    np.add.at(R, o.pair, o.probability * o.reward)
    return P.reshape(S, A, S), R.reshape(S, A)


def values(f, allowed=None, policy=None):
    f = np.asarray(f, np.float64)
    if policy is not None:
        return (np.where(policy > 0, f, 0) * policy).sum(-1)
    if allowed is None:
        return f.max(-1)
    return np.where(allowed.any(-1), np.where(allowed, f, -np.inf).max(-1), 0)


def backup(mdp, f, policy=None):
    P, R = dense(mdp)
    return R + mdp.gamma * P @ values(f, mdp.allowed, policy)


def losses(F, targets, data, gamma, policy=None):
    """[M, N], row by row."""
    fitted = np.asarray(F, np.float64)[:, data.state, data.action]
    following = np.where(data.done, 0, data.next_state)
    rows = []
    for target in targets:
        y = data.reward + gamma * np.where(data.done, 0, values(target, data.allowed, policy)[following])
        rows.append([np.mean((member - y) ** 2) for member in fitted])
    return np.array(rows)


def distances(F, targets, mdp, rho=None, policy=None):
    """[M, N]."""
    rho = mdp.allowed / mdp.allowed.sum() if rho is None else rho
    F = np.where(mdp.allowed, np.asarray(F, np.float64), 0)
    P, R = dense(mdp)
    return np.array(
        [(rho * (F - R - mdp.gamma * P @ values(f, mdp.allowed, policy)) ** 2).sum((1, 2)) for f in targets]
    )


def optimal_q(mdp, sweeps=20_000):
    P, R = dense(mdp)
    q = np.zeros_like(R)
    for _ in range(sweeps):
        q, previous = R + mdp.gamma * P @ values(q, mdp.allowed), q
        if (q == previous).all():
            break
    return q


def policy_values(mdp, policy):
    P, R = dense(mdp)
    policy = np.asarray(policy)
    policy = np.eye(mdp.num_actions)[policy] if policy.ndim == 1 else policy
    chain = np.einsum("sa,sat->st", policy, P)
    return np.linalg.solve(np.eye(len(chain)) - mdp.gamma * chain, (policy * R).sum(1))


def orbit(mdp, length, first=None):
    """Value iteration's path, [length, S, A]."""
    P, R = dense(mdp)
    path = [np.zeros_like(R) if first is None else first]
    while len(path) < length:
        path.append(R + mdp.gamma * P @ values(path[-1], mdp.allowed))
    return np.array(path)
