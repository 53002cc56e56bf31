"""The order in which a cluster merges sums."""

import random

import pytest

pytest.importorskip("distributed")

from gpu_pca.runtime.cluster.dispatch import Tree


def merged(leaves, span, seed):
    """As nested pairs, where tasks are added and finish in a random order."""
    tree, rng, sums = Tree(span), random.Random(seed), {}
    while not (tree.root and tree.root.finished):
        running = [node for node in tree.nodes if not node.finished]
        if running and rng.random() < 0.5:
            rng.choice(running).finished = True
        elif tree.leaves < leaves:
            leaf = tree.add()
            sums[leaf] = leaf.first
        else:
            tree.closed = True
        for left, right in tree.ready_pairs():
            sums[tree.join(left, right)] = sums[left], sums[right]
    return sums[tree.root]


@pytest.mark.parametrize(
    ("leaves", "span", "expected"),
    [
        (1, 1, 0),
        (4, 1, (((0, 1), 2), 3)),
        (7, 8, (((0, 1), (2, 3)), ((4, 5), 6))),
        (11, 4, ((((0, 1), (2, 3)), ((4, 5), (6, 7))), ((8, 9), 10))),
    ],
)
def test_the_tree_does_not_depend_on_which_task_finishes_first(leaves, span, expected):
    assert {merged(leaves, span, seed) for seed in range(50)} == {expected}
