import math
from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2lab

from cubemap.products.colours import as_rgb, class_colours

names = st.text("abcdef甘蔗", min_size=1, max_size=6) | st.sampled_from(["maize", "corn", "water"])


@given(st.lists(names, min_size=2, max_size=22, unique=True))
def test_the_colours_of_a_legend_are_told_apart_at_a_glance(legend):
    lab = rgb2lab(np.uint8([as_rgb(colour) for colour in class_colours(legend)]))
    assert min(math.dist(a, b) for a, b in combinations(lab, 2)) > 15


def test_the_most_classes_that_a_map_holds_all_differ():
    assert len(set(class_colours([str(number) for number in range(255)]))) == 255


@given(st.lists(names, min_size=1, max_size=10, unique=True))
def test_order_and_spelling_change_no_colour(legend):
    shouted = [f" {name.upper()}" for name in reversed(legend)]
    assert class_colours(shouted) == class_colours(legend)[::-1]


@given(st.lists(st.text("abcdef", min_size=1, max_size=6), max_size=30, unique=True))
def test_a_customary_colour_is_kept_whatever_else_is_mapped(others):
    assert class_colours([*others, "water"])[-1] == class_colours(["水体"])[0]


def test_a_chosen_colour_displaces_the_class_that_usually_has_it():
    [blue] = class_colours(["water"])
    water, tea = class_colours(["water", "tea"], {"Tea": blue})
    assert tea == blue != water
