"""scikit-learn's own trees, in the form that the kernel takes."""

import numpy as np

from cubemap.models.forest.fit import as_forest
from cubemap.models.forest.trees import Forest


def from_scikit_learn(*fitted):
    return Forest.join([_converted(each.tree_) for each in fitted])


def _converted(tree):
    return as_forest(
        tree.n_features,
        children=np.column_stack([tree.children_left, tree.children_right]),
        depth=tree.compute_node_depths(),
        feature=tree.feature,
        threshold=tree.threshold,
        missing_left=tree.missing_go_to_left == 1,
        shares=tree.value[tree.children_left < 0, 0],
    )
