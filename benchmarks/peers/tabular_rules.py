"""The usual rules for a noisy table, each by policy iteration on the counted model. Each gives probabilities."""

import dataclasses

import numpy as np

from benchmarks.cases import Model
from benchmarks.policy_models import policy_values

COUNTS = (2, 3, 5, 10, 20, 50)
PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class Rules:
    """A state that was never acted in is worth the least that the logged rewards allow."""

    def __init__(self, log, shape, gamma):
        model = Model.counted(log, shape, min(gamma, 1 - 1e-9))
        self.visits = np.rint(model.rho * len(log)).reshape(shape)
        self.seen = self.visits.any(1)
        least = log.reward.min()
        floor = min(least, least / (1 - model.gamma))
        self.model = dataclasses.replace(model, reward=np.where(self.seen.repeat(shape[1]), model.reward, floor))
        self.behaviour = np.where(self.seen[:, None], self.visits, 1)
        self.behaviour /= self.behaviour.sum(1, keepdims=True)
        # The range of the behaviour's targets frees the penalty of the rewards' units.
        onward = np.where(self.seen, policy_values(model, self.behaviour), 0)[log.next_state] * ~log.done
        self.scale = np.ptp(log.reward + gamma * onward)

    def _improve(self, model, free, kept):
        """Keeps the probabilities `kept`, and gives the rest to the best `free` action."""
        shares = self.behaviour
        for _ in range(100):
            q = (model.reward + model.gamma * (model.P @ policy_values(model, shares))).reshape(free.shape)
            better = kept + (1 - kept.sum(1, keepdims=True)) * np.eye(q.shape[1])[np.where(free, q, -np.inf).argmax(1)]
            if shares is not self.behaviour and (((better - shares) * q).sum(1) <= 1e-9 * self.scale).all():
                break
            shares = better
        return np.where(self.seen[:, None], better, better[self.seen].mean(0))

    def count_filter(self, least):
        """Only actions with enough rows, or else the commonest. With 1, it is the plain table."""
        free = self.visits >= np.minimum(least, self.visits.max(1, keepdims=True))
        return self._improve(self.model, free, 0 * self.visits)

    def lcb(self, penalty):
        reward = self.model.reward - penalty * self.scale / np.sqrt(np.maximum(self.visits.ravel(), 1))
        return self._improve(dataclasses.replace(self.model, reward=reward), self.visits > 0, 0 * self.visits)

    def spibb(self, least):
        """Actions with too few rows keep their logged probabilities."""
        return self._improve(self.model, self.visits >= least, self.behaviour * (self.visits < least))

    def all(self):
        """Each policy, by its rule and setting."""
        found = {("Plain table", 1): self.count_filter(1)}
        found |= {("Count filter", least): self.count_filter(least) for least in COUNTS}
        found |= {("LCB", penalty): self.lcb(penalty) for penalty in PENALTIES}
        return found | {("SPIBB", least): self.spibb(least) for least in COUNTS}
