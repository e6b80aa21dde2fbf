"""The layers that are segmented, and the scale that is chosen on them."""

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import scale

from benchmarks import patchwork
from cubemap.segment.components import Projection, fit_components, fit_discriminants, near_pairs
from cubemap.segment.scale import choose_scale
from cubemap.segment.segmenter import Segmenter
from cubemap.sensors import MISSING


def components_of(values):
    stored, valid = values.reshape(-1, *values.shape[2:]), np.ones(values.shape[2:], bool)
    follows = np.arange(len(stored)) % values.shape[1] > 0
    return fit_components(near_pairs([stored], [valid]), follows)(stored), valid


def test_the_layers_span_the_principal_components():
    rng = np.random.default_rng(0)
    pairs = (rng.normal(size=(2, 500, 10)) @ rng.normal(size=(10, 10))).astype("f4")
    layers = fit_components(pairs, np.zeros(10, bool))(pairs[0].T)
    assert subspace_angles(layers, PCA(6).fit_transform(scale(pairs[0].astype(float)))).max() < 1e-3


def test_the_noise_inside_fields_has_unit_variance_whatever_the_units():
    fields, rng = patchwork.radar(128, 900, seed=0).fields, np.random.default_rng(0)
    signal = rng.normal(0, 3, (2, 5, fields.max() + 1))[..., fields]
    values = (signal + rng.normal(size=signal.shape)) * [[[[1e-3]]], [[[500]]]]
    layers, _ = components_of(values.astype("f4"))
    inside = layers[fields == np.bincount(fields.ravel()).argmax()]
    np.testing.assert_allclose(np.cov(inside.T), np.eye(6), atol=0.2)


def test_a_gap_is_bridged_within_its_band():
    follows = np.array([False, True, True, True, False, True])
    same = Projection(np.full(6, 10, "f4"), follows, np.eye(6, dtype="f4"))
    gap = MISSING
    stored = np.int16([[12, gap, gap, 16, gap, 30], [gap, 11, 13, gap, gap, gap]]).T
    np.testing.assert_array_equal(same(stored), [[2, 4, 4, 6, 20, 20], [1, 1, 3, 3, 0, 0]])


def test_the_discriminant_is_scikit_learns_but_for_shrinkage():
    rng, classes = np.random.default_rng(0), np.repeat([3, 7], 400)
    values = rng.normal(size=(800, 4)) @ (np.eye(4) + 0.3) + np.outer(classes, [0.4, 0, -0.1, 0])
    ours = fit_discriminants(values.astype("f4"), classes, np.zeros(4, bool))(values.T.astype("f4"))
    theirs = LinearDiscriminantAnalysis().fit_transform(values, classes)
    assert abs(np.corrcoef(ours.T, theirs.T)[0, 1]) > 0.99


@pytest.mark.parametrize(
    "scene",
    [
        lambda: patchwork.radar(128, 64, seed=21),
        lambda: patchwork.radar(192, 5000, seed=22, n_classes=2),
        lambda: patchwork.radar(128, 500, seed=23, n_classes=9, blur=0.6),
        lambda: patchwork.optical(128, 300, seed=24),
        lambda: patchwork.aerial(160, 900, seed=25),
    ],
    ids=["small fields", "large fields", "blurred", "cloudy", "aerial"],
)
def test_the_chosen_scale_gives_pure_segments_near_the_size_of_fields(scene):
    land = scene()
    layers, valid = components_of(land.values)
    settings = {"shape": 0.1, "compactness": 0.5, "refine": True, "max_extent": 128}
    chosen = choose_scale(Segmenter(scale=0, **settings), [layers], [valid])
    labels = Segmenter(scale=chosen, **settings)(layers, valid)
    pure = sum(np.bincount(land.truth[labels == i]).max() for i in range(labels.max() + 1))
    assert pure > 0.96 * labels.size
    assert labels.max() < 6 * len(np.unique(land.fields))
