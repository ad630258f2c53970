"""Long, thin models, on which planning is easily slow or inexact."""

import numpy as np

from jfqi import MDP


def lazy_walk(length, gamma=1, slowest=1e-3):
    """A fair walk that pays 1 at the right exit, where each state has its own chance of moving."""
    state, kind = np.indices((length, 3)).reshape(2, -1)
    moving = (slowest ** np.random.default_rng(0).random(length))[state]
    target = state + kind - 1
    inside = np.clip(target, 0, length - 1)
    probability = np.where(kind == 1, 1 - moving, moving / 2)
    return MDP.from_outcomes(state, 0 * state, inside, probability, target == length, target != inside, gamma=gamma)


def corridor(length, gamma=1, slip=0.0, cost=0.0, prize=1.0, left_prize=None):
    """Actions go left, stay and go right; a slip goes the other way. The left end is a wall unless it has a prize."""
    state, action, slipped = np.indices((length, 3, 2)).reshape(3, -1)
    target = state + (action - 1) * (1 - 2 * slipped)
    done = (target == length) | ((target < 0) & (left_prize is not None))
    reward = prize * (target == length) + (left_prize or 0) * (target < 0) - cost
    probability = np.where(slipped, slip, 1 - slip)
    return MDP.from_outcomes(state, action, np.clip(target, 0, length - 1), probability, reward, done, gamma=gamma)
