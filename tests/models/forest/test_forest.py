import io
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

from cubemap.cube.encoding import as_float
from cubemap.errors import CubemapError
from cubemap.models.forest.fit import fit_forest
from cubemap.models.forest.trees import Forest
from cubemap.sensors import MISSING
from tests.models.forest.oracles import from_scikit_learn


def simulate(seed, n, n_features=6, n_classes=3, spread=300, gaps=0.0):
    """Stored values as (n, feature), and their classes. A small spread gives mixed leaves."""
    random = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(size=(n_classes, n_features))
    classes = random.integers(n_classes, size=n)
    values = (centres[classes] + random.normal(size=(n, n_features))) * spread
    stored = values.clip(-32767, 32767).astype(np.int16)
    stored[random.random(stored.shape) < gaps] = MISSING
    return stored, classes


@pytest.fixture(scope="module")
def forest():
    stored, classes = simulate(1, 400, spread=1, gaps=0.1)
    return fit_forest(as_float(stored), classes, n_classes=3, trees=9, seed=0)


@given(
    seed=st.integers(0, 1000),
    trees=st.sampled_from([1, 2, 7, 16]),
    n_features=st.integers(1, 9),
    n_classes=st.integers(2, 10),
    spread=st.sampled_from([1, 300, 20_000]),
    training_gaps=st.sampled_from([0, 0.3]),
)
def test_probabilities_are_scikit_learns(seed, trees, training_gaps, **shape):
    stored, classes = simulate(seed, 300, gaps=training_gaps, **shape)
    oracle = RandomForestClassifier(trees, random_state=seed).fit(as_float(stored), classes)
    pixels, _ = simulate(seed + 1, 1300, gaps=0.2, **shape)
    pixels[:2] = [[32767], [-32767]]
    expected = oracle.predict_proba(as_float(pixels)).T

    forest = fit_forest(
        as_float(stored), classes, n_classes=shape["n_classes"], trees=trees, seed=seed
    )

    for values in (pixels.T, as_float(pixels).T):
        np.testing.assert_allclose(forest.probabilities(values), expected, atol=1e-7)


@pytest.mark.parametrize("trees", [255, 256, 500])
def test_many_votes_and_their_ties_are_exact(trees):
    stored, classes = simulate(2, 40)
    oracle = RandomForestClassifier(trees, random_state=0).fit(stored, classes)
    pixels, _ = simulate(3, 3000)
    expected = oracle.predict_proba(pixels).T

    actual = from_scikit_learn(*oracle.estimators_).probabilities(pixels.T)

    np.testing.assert_array_equal(actual, expected.astype(np.float32))
    assert ((expected == expected.max(axis=0)).sum(axis=0) > 1).any()
    np.testing.assert_array_equal(actual.argmax(axis=0), oracle.predict(pixels))


def test_deep_trees_on_floats_next_to_their_thresholds():
    random = np.random.default_rng(4)
    values = random.normal(size=(6000, 2)).astype(np.float32)
    oracle = RandomForestClassifier(3, random_state=0).fit(values, random.integers(5, size=6000))
    edges = oracle.estimators_[0].tree_.threshold.astype(np.float32)
    edges = np.concatenate([np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf)])
    pixels = np.column_stack([edges, random.permutation(edges)])

    actual = from_scikit_learn(*oracle.estimators_).probabilities(pixels.T)

    assert oracle.estimators_[0].get_n_leaves() > 2000
    np.testing.assert_allclose(actual, oracle.predict_proba(pixels).T, atol=1e-7)


@pytest.mark.parametrize("depth", [10, 13])
def test_every_pixel_takes_its_own_path_in_a_full_tree_of_255_classes(depth):
    """The tree is a binary search for the value, whose remainder is its class."""
    n = 2**depth
    levels = [(np.arange(2**level) + 0.5) * (n >> level) - 0.5 for level in range(depth)]
    children = np.arange(1, 2 * n - 1).reshape(-1, 2)
    built = Forest(
        n_features=1,
        starts=np.array([0, n - 1], np.int32),
        feature=np.zeros(n - 1, np.int32),
        threshold=np.concatenate(levels, dtype=np.float32),
        missing_left=np.zeros(n - 1, bool),
        children=np.where(children < n - 1, children, ~((children - n + 1) % 255)).astype(np.int32),
        mixed=np.zeros((0, 255)),
    )
    values = np.arange(n).reshape(1024, -1).T.ravel().astype(np.int16)

    actual = Forest.from_bytes(built.to_bytes()).probabilities(values[None])

    np.testing.assert_array_equal(actual, np.arange(255)[:, None] == values % 255)


@given(cuts=st.lists(st.integers(0, 20_000), max_size=3))
def test_tiling_changes_no_bit(forest, cuts):
    pixels = np.ascontiguousarray(simulate(5, 20_000, spread=1, gaps=0.1)[0].T)
    pixels.flags.writeable = False
    pieces = [forest.probabilities(piece) for piece in np.split(pixels, sorted(cuts), axis=1)]
    assert len(forest.mixed)
    np.testing.assert_array_equal(np.hstack(pieces), forest.probabilities(pixels))


def test_a_class_without_samples_keeps_its_place():
    values, classes = np.array([[0], [1], [10], [11]] * 5, np.float32), np.array([1, 1, 3, 3] * 5)
    forest = fit_forest(values, classes, n_classes=5, trees=10, seed=0)
    assert forest.probabilities(values[1:3].T).T.tolist() == [[0, 1, 0, 0, 0], [0, 0, 0, 1, 0]]


@pytest.mark.parametrize("value", [7, np.nan])
def test_trees_without_a_split(value):
    values = np.full((30, 2), value, np.float32)
    for classes in (np.arange(30) % 2, np.zeros(30, int)):
        oracle = RandomForestClassifier(5, random_state=1).fit(values, classes)
        forest = fit_forest(values, classes, n_classes=2, trees=5, seed=1)
        actual = Forest.from_bytes(forest.to_bytes()).probabilities(values.T)
        np.testing.assert_allclose(actual[0], oracle.predict_proba(values)[:, 0], atol=1e-7)


def test_weights_set_how_often_a_sample_is_drawn():
    classes = np.arange(400) % 2
    weights = np.where(classes, 3, 1).astype(np.float32)
    forest = fit_forest(np.zeros((400, 1)), classes, weights, n_classes=2, trees=30, seed=0)
    assert forest.probabilities(np.zeros((1, 1)))[1] == pytest.approx(0.75, abs=0.02)


def test_the_seed_alone_decides_the_file():
    stored, classes = simulate(6, 300, gaps=0.1)
    files = [
        fit_forest(as_float(stored), classes, n_classes=3, trees=12, **options).to_bytes()
        for options in ({"seed": 0, "threads": 1}, {"seed": 0, "threads": 4}, {"seed": 1})
    ]
    assert files[0] == files[1] != files[2]


def test_values_of_the_wrong_shape_are_refused(forest):
    with pytest.raises(CubemapError, match=r"6 features.*\(10, 6\)"):
        forest.probabilities(np.zeros((10, 6), np.int16))


def test_a_stored_forest_predicts_the_same_without_scikit_learn(forest, tmp_path):
    (tmp_path / "forest.npz").write_bytes(forest.to_bytes())
    pixels = simulate(7, 100, spread=1, gaps=0.1)[0].T
    np.save(tmp_path / "pixels.npy", pixels)
    script = """
import sys, numpy as np
from cubemap.models.forest.trees import Forest
forest = Forest.from_bytes(open(sys.argv[1] + "/forest.npz", "rb").read())
np.save(sys.argv[1] + "/result.npy", forest.probabilities(np.load(sys.argv[1] + "/pixels.npy")))
assert not {"sklearn", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "result.npy"), forest.probabilities(pixels))


def changed(forest, name, index, value):
    array = getattr(forest, name).copy()
    array[index] = value
    return replace(forest, **{name: array})


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda f: changed(f, "children", (1, 0), 1), "do not form trees"),
        (lambda f: changed(f, "children", 0, 1), "do not form trees"),
        (lambda f: changed(f, "children", (0, 0), f.starts[1]), "do not form trees"),
        (lambda f: changed(f, "children", (0, 0), ~(3 + len(f.mixed))), "leaf is unknown"),
        (lambda f: changed(f, "feature", 0, 6), "unknown feature"),
        (lambda f: changed(f, "feature", 0, -1), "unknown feature"),
        (lambda f: changed(f, "threshold", 0, np.nan), "not a number"),
        (lambda f: changed(f, "starts", -1, f.starts[-1] + 1), "do not cover"),
        (lambda f: changed(f, "starts", 1, 0), "do not cover"),
        (lambda f: changed(f, "mixed", 0, 2), "add up"),
        (lambda f: replace(f, threshold=f.threshold[1:]), "do not fit"),
        (lambda f: replace(f, children=f.children.astype(np.int64)), "int64"),
        (lambda f: replace(f, mixed=f.mixed.astype(object)), "allow_pickle"),
    ],
)
def test_a_forest_that_would_mislead_the_kernel_is_refused(forest, damage, fault):
    with pytest.raises(CubemapError, match=f"damaged.*{fault}"):
        Forest.from_bytes(damage(forest).to_bytes())


def test_other_files_are_refused(forest):
    other = io.BytesIO()
    np.savez(other, weights=np.zeros(3))
    for content in (b"", b"text", forest.to_bytes()[:-40], other.getvalue()):
        with pytest.raises(CubemapError, match="damaged"):
            Forest.from_bytes(content)


@pytest.mark.parametrize("kind", ["stored", "floats", "flat features"])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_large_trees_have_scikit_learns_very_splits(kind, gaps):
    """Nodes of every size, and ranks of one and of several digits."""
    stored, classes = simulate(3, 6000, n_features=17, n_classes=6, gaps=gaps)
    values = as_float(stored)
    if kind == "floats":
        values += np.random.default_rng(0).random(values.shape, np.float32)
    if kind == "flat features":
        values[:, 2:] //= 700
        values[:, 4], values[:, 9] = 5, np.nan
    oracle = RandomForestClassifier(3, random_state=7).fit(values, classes)
    ours = fit_forest(values, classes, n_classes=6, trees=3, seed=7)
    theirs = from_scikit_learn(*oracle.estimators_)
    for name in ("starts", "feature", "threshold", "missing_left"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))
    assert len(ours.feature) > 500
