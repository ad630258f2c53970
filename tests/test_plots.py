"""The plots show the numbers that they are given, also when those are zero or infinite."""

import io

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import jfqi
from jfqi import MDP, plots
from tests.instances import ARMS, GUESSES, balanced_log, cyc


@pytest.fixture(scope="module")
def cycling():
    mdp, F = cyc()
    data, runs = balanced_log(mdp, 2500), jfqi.replicate(jax.random.key(0), mdp, F, [99, 9], iterations=2, repeats=4)
    return jfqi.analyze(mdp, F, data, iterations=2), runs, jfqi.empirical_loss(F, F, data, 0.5)


def drawn(plot, subject):
    ax = Figure().subplots()
    assert plot(subject, ax) is ax
    return ax


def test_each_plot_holds_its_numbers(cycling):
    analysis, runs, losses = cycling
    ends = [bar.get_x() + bar.get_width() for bar in drawn(plots.ladder, analysis).patches]
    np.testing.assert_allclose(ends, analysis.ladder)
    lines = {line.get_label(): line.get_ydata() for line in drawn(plots.error_by_iteration, analysis).lines}
    np.testing.assert_array_equal(lines["step error"], analysis.errors.total)
    assert "its estimation part (0)" in lines
    slow, _, _, rms = (line.get_xydata() for line in drawn(plots.error_by_size, runs).lines)
    np.testing.assert_allclose([*slow.T, rms[:, 1]], [[9, 99], runs.radius.slow[::-1], runs.rms[::-1]])
    assert drawn(plots.coverage, analysis.assumptions.coverage).patches[0].get_data().values.tolist() == [4, 4]
    assert drawn(plots.loss_matrix, losses).lines[0].get_xdata().tolist() == [1, 2, 1]
    with pytest.raises(ValueError, match="finite matrix"):
        plots.loss_matrix(losses[0])


def test_each_band_belongs_to_the_line_of_its_colour_and_no_line_breaks_off(cycling):
    key = jax.random.key(0)
    runs = jfqi.replicate(key, ARMS, np.array([[[0, 0.5]], [[0.6, 0.5]]]), [1, 10**4], iterations=1)
    found = jfqi.sample_complexity(key, GUESSES, ARMS, 0.05, iterations=1)
    for plot, subject, bands in (
        (plots.error_by_size, runs, [np.quantile(runs.step_error, [0.05, 0.95], axis=1)]),
        (plots.sample_complexity, found, [found.band]),
        (plots.error_by_iteration, cycling[0], []),
    ):
        ax = drawn(plot, subject)
        for shape, band in zip(ax.collections, bands, strict=True):
            (line,) = (line for line in ax.lines if to_rgb(line.get_color()) == tuple(shape.get_facecolor()[0, :3]))
            assert set(shape.get_paths()[0].vertices[:, 1]) == set(np.ravel(band))
            assert (band[0] <= line.get_ydata()).all() and (line.get_ydata() <= band[1]).all()
        heights = np.concatenate([line.get_ydata() for line in ax.lines])
        assert ax.get_ylim()[0] < heights.min() == 0 and heights.max() < ax.get_ylim()[1]
    ax = drawn(plots.sample_complexity, found)
    assert all(line.get_xdata()[-1] >= ax.get_xlim()[1] for line in ax.lines[:3])
    assert [296, 0.05] in ax.lines[1].get_xydata().tolist()


def test_new_axes_are_made_when_none_are_given(cycling):
    matplotlib.use("Agg")
    from matplotlib import pyplot

    ax = plots.ladder(cycling[0])
    assert ax is pyplot.gca()
    pyplot.close(ax.figure)


def test_a_page_survives_zeros_infinities_and_markup(cycling):
    mdp, F = cyc()
    refused = jfqi.analyze(mdp.with_gamma(1), F, balanced_log(mdp), rho=[[0.5, 0.5], [0, 0]], iterations=2)
    idle = MDP.from_outcomes([0, 0, 1, 1], [0, 1, 0, 1], [1] * 4, [1] * 4, [0] * 4, gamma=0.5)
    runs = jfqi.replicate(jax.random.key(0), idle, 0 * F, [9, 99], iterations=2, repeats=4)
    nothing = jfqi.analyze(idle, 0 * F, balanced_log(idle), iterations=2), runs, np.zeros((2, 2))
    for parts, panels in ((cycling, 6), ((refused,), 3), (nothing, 6)):
        figure = plots.page(*parts, title=r"$\nonsense{$")
        figure.savefig(io.BytesIO(), dpi=20)
        assert len(figure.axes) == panels
    assert (
        [text.get_text() for text in drawn(plots.ladder, refused).texts].count(" no bound ")
        == np.isinf(refused.ladder).sum()
        > 0
    )
