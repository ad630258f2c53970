"""Draws the pictures of regressors.md: `python docs/draw_regressors.py`."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

import jfqi
from jfqi.regressors import KNN, MLP, Linear

IMAGES = Path(__file__).parent / "images"
ACTION_COLOURS = ["#9ecae1", "#fdd0a2"]


def divergence():
    log, features = jfqi.problems.two_state_divergence()
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    runs = [("Linear", Linear(features), gamma) for gamma in (0.9, 0.84, 0.8)] + [("KNN", KNN(features=features), 0.9)]
    for name, regressor, gamma in runs:
        fit = jfqi.fqi(regressor, log, gamma, 100, features, tolerance=0.05, keep=True)
        values = [features[1, 0], *(iterate([1]).item() for iterate in fit.iterates)]
        axes.semilogy(values, label=f"{name}, γ = {gamma}: {fit.status}")
    axes.set(xlabel="iteration", ylabel="value of the second state (truly 0)")
    axes.legend(frameon=False)
    figure.savefig(IMAGES / "divergence.png", dpi=100)


def car_policy():
    car = jfqi.problems.CarOnTheHill()
    log = car.log(jax.random.key(1))
    position, speed = np.meshgrid(np.linspace(-1, 1, 200), np.linspace(-3, 3, 200))
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.9), sharey=True, layout="constrained")
    for axes, (name, regressor) in zip(
        panels, {"KNN()": KNN(), "MLP(pessimism=0.3)": MLP(pessimism=0.3)}.items(), strict=True
    ):
        fit = jfqi.fqi(regressor, log, car.gamma, 50)
        actions = fit.act(np.column_stack([position.ravel(), speed.ravel()])).reshape(position.shape)
        axes.pcolormesh(position, speed, actions, cmap=ListedColormap(ACTION_COLOURS))
        path, done = [np.array([[-0.5, 0.0]])], False
        while not done and len(path) < 100:
            state, _, done = car.step(path[-1], fit.act(path[-1]))
            path.append(state)
        (line,) = axes.plot(*np.concatenate(path).T, "k.-", linewidth=1, label="a run from rest")
        axes.set(title=f"{name}: score {car.score(fit):.3f}", xlabel="position", xlim=(-1, 1), xticks=[-1, 0, 1])
    panels[0].set_ylabel("speed")
    keys = [
        Patch(color=colour, label=f"push {way}") for colour, way in zip(ACTION_COLOURS, ("left", "right"), strict=True)
    ]
    figure.legend(handles=[*keys, line], loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(IMAGES / "car-policy.png", dpi=100)


if __name__ == "__main__":
    divergence()
    car_policy()
