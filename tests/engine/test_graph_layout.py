"""Components, the order of elimination and the tiles' tables, on random designs."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import glmm_jax as gj
from glmm_jax.engine.data import take
from glmm_jax.engine.graph_layout import MAX_DENSE_EFFECTS, graph_blocks
from tests.engine.joint_models import PARAMS, model_of, rows_for


@st.composite
def designs(draw):
    """Islands of rows, in which each factor is random or a coarsening of the one before."""
    rng, n = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(4, 300))
    island, by = rng.geometric(draw(st.sampled_from([0.1, 0.6, 1.0])), n), {}
    within = np.arange(n)
    for name in "abcd"[: draw(st.integers(2, 4))]:
        within = within // 3 if draw(st.booleans()) else rng.integers(draw(st.integers(2, 40)), size=n)
        by[name] = 1000 * island + within
    try:
        data = gj.group({"row": np.arange(n)}, by)
    except ValueError:
        assume(False)
    return by, data, {name: draw(st.integers(1, 3)) for name in by}


@settings(max_examples=60)
@given(designs())
def test_components_are_the_smallest_sets_that_hold_whole_levels(design):
    by, data, _ = design
    linked = np.any([labels[:, None] == labels for labels in by.values()], axis=0).astype(np.float32)
    for _ in range(9):
        linked = np.minimum(linked @ linked, 1)
    rows, subject = np.asarray(data.rows["row"]), np.repeat(np.arange(data.n_subjects), data.counts)
    np.testing.assert_array_equal(linked[np.ix_(rows, rows)] > 0, subject[:, None] == subject)
    np.testing.assert_array_equal(rows, data.positions)
    for name, labels in by.items():
        np.testing.assert_array_equal(data.labels[name][data.factors.codes[name]], labels[rows])
        np.testing.assert_array_equal(data.subject_of[name][data.factors.codes[name]], subject)


@settings(max_examples=120)
@given(designs(), st.sampled_from([16, 4095]), st.booleans())
def test_tiles_hold_every_row_once_with_its_own_levels(design, budget, reusable):
    _, data, sizes = design
    order, codes, seen = data.factors.order(sizes), data.factors.codes, []
    for block in graph_blocks(data.factors, order, budget, reusable):
        for number in range(block.n_tiles):
            ranks, owner, _, graph = take(block.placements, number)
            rows, node = graph.rows, np.broadcast_to(graph.leaf, graph.rows.shape)
            seen += rows[graph.mask].tolist()
            for name, nodes in zip(order.names[: order.depth], graph.nodes, strict=False):
                np.testing.assert_array_equal(nodes.level[node], codes[name][rows])
                node = nodes.link[node]
            np.testing.assert_array_equal(node[0], owner)
            assert (np.asarray(data.by_size)[ranks[node]] == data.subject_of[name][codes[name][rows]]).all()
            if order.crossed:
                check_crossing(graph, order, codes)
    assert sorted(seen) == list(range(data.n_rows))


def check_crossing(graph, order, codes):
    crossing, expected = graph.crossing, []
    for name, size, nodes in list(zip(order.names, order.sizes, graph.nodes, strict=True))[order.depth :]:
        link = dict(zip(nodes.level.tolist(), nodes.link.tolist(), strict=True))
        expected += [np.vectorize(link.get)(codes[name][graph.rows]) + j for j in range(size)]
    np.testing.assert_array_equal(crossing.position[:, crossing.cell], expected)
    np.testing.assert_array_equal(np.unique(expected), np.flatnonzero(~crossing.unused))
    edge, node = crossing.edge, graph.leaf
    for edges, nodes in zip(crossing.edges, graph.nodes, strict=False):
        np.testing.assert_array_equal(edges.position.ravel()[edge], expected)
        assert (edges.node[edge % len(edges.node)] == node).all()
        used = np.unique(edge % len(edges.node)).tolist()
        if edges.pairs is None:
            run = edges.node[edges.panels] // (len(nodes.slot) // len(edges.panels))
            assert edges.panels[edges.panels >= 0].tolist() == used
            assert (run == np.arange(len(run))[:, None])[edges.panels >= 0].all()
        else:
            pairs = [(a, b) for a, b in edges.pairs.swapaxes(1, 2).reshape(-1, 2).tolist() if a >= b]
            assert sorted(pairs) == [(a, b) for a in used for b in used if a >= b and edges.node[a] == edges.node[b]]
        edge, node = (None, None) if edges.parent is None else (edges.parent.ravel()[edge], nodes.link[node])


def test_tiny_components_are_not_padded_to_the_rows_of_a_giant():
    giant, tiny = np.arange(60_000), np.arange(1600)
    by = {"a": np.append(giant // 30, 2000 + tiny // 2), "b": np.append(giant % 30, 30 + tiny // 4 * 2 + tiny % 2)}
    factors = gj.group(np.zeros(61_600), by).factors
    blocks = graph_blocks(factors, factors.order({"a": 1, "b": 1}), 4095)
    assert sum(block.placements.graph.mask.size for block in blocks) < 2 * 61_600


def shapes(by):
    factors = gj.group(np.zeros(len(by["a"])), by).factors
    (block,) = graph_blocks(factors, factors.order(dict.fromkeys(by, 1)), 4095, True)
    return [table.shape[1:] for table in jax.tree.leaves(block.placements)]


@pytest.mark.parametrize(("rows", "classes"), [(10, 10), (3, 4), (25, 2)])
def test_nested_data_of_one_kind_have_one_shape_of_tile(rows, classes):
    designs = (np.arange(schools * classes * rows) // rows for schools in (3, 17, 140, 5000))
    first, *others = (shapes({"a": a, "b": a // classes}) for a in designs)
    assert others == [first] * 3


def test_small_crossed_designs_have_one_shape_of_tile():
    designs = ((np.arange(a * b), b) for a, b in [(12, 10), (30, 24), (55, 31)])
    first, *others = (shapes({"a": row // b, "b": row % b}) for row, b in designs)
    assert others == [first] * 2


def test_reusable_tiles_add_little_to_large_data_or_to_the_pairs_of_skewed_ones():
    def entries(by, reusable):
        factors = gj.group(np.zeros(len(by["a"])), by).factors
        blocks = graph_blocks(factors, factors.order(dict.fromkeys(by, 1)), 4095, reusable)
        return sum(table.size for table in jax.tree.leaves([block.placements for block in blocks]))

    row, rng = np.arange(110_000), np.random.default_rng(0)
    for schools in (row // 1100, row // 500):
        assert entries(by := {"a": row // 25, "b": schools}, True) < 1.3 * entries(by, False)
    for items in (400, 2000):  # five raters see every item, and thousands see one
        a, b = np.append(row[: 5 * items] // items, 5 + row[:9000]), np.append(row[: 5 * items], rng.permutation(9000))
        assert entries(by := {"a": a, "b": b % items}, True) < 5 * entries(by, False)


def test_the_order_follows_the_labels_and_the_number_of_effects():
    row = np.arange(120)
    factors = gj.group(row, {"item": row % 7, "pupil": row // 3, "school": row // 30, "test": row}).factors
    assert factors.order(dict.fromkeys(factors.codes, 1)).names == ("test", "pupil", "school", "item")
    order = factors.order({"item": 8, "pupil": 1, "school": 1, "test": 1})
    assert order.names[: order.depth] == ("test", "item")


@pytest.mark.parametrize(
    ("by", "options", "message"),
    [
        ({"a": [0, 0, 1, 1], "b": ["x"] * 4}, {}, "'b' has only one level"),
        ({"a": [0, 0, 1, 1], "b": ["y", "y", "x", "x"]}, {}, "'a' and 'b' split the rows into the same groups"),
        ({"a": [0, 0, 1, 1], "b": [0, 1, 0]}, {}, "lengths are {'a': 4, 'b': 3}"),
        ({"a": [0, 0, 1, 1], "b": [0, 1, None, 1]}, {}, r"by\['b'\] has a missing label at position 2"),
        ({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, {"subjects": {"x": [1.0]}}, "subjects= needs one grouping factor"),
    ],
)
def test_bad_factors_are_explained(by, options, message):
    with pytest.raises(ValueError, match=message):
        gj.group(np.zeros(4), by, **options)


def test_mismatches_and_rules_that_do_not_apply_are_explained():
    model, row = model_of({"a": 1, "b": 1}), np.arange(12)
    crossed = gj.group(rows_for(12), {"a": row // 3, "b": row % 3})
    with pytest.raises(ValueError, match="not all nested in one another"):
        gj.log_marginal(model, PARAMS, crossed, gj.Quadrature(3))
    with pytest.raises(ValueError, match=r"log_density has the keys \['a', 'b'\] and by= has no dict"):
        gj.log_marginal(model, PARAMS, gj.group(rows_for(12), row // 3))
    with pytest.raises(ValueError, match="effects must be a dict with the keys of log_density"):
        gj.Model(model.log_likelihood, model.log_density, np.zeros(2))
    with pytest.raises(ValueError, match="start must be a dict"):
        gj.integrate(model, PARAMS, crossed, start=np.zeros(2))


def test_too_large_a_dense_part_is_refused_with_its_size():
    assert MAX_DENSE_EFFECTS >= 10_000
    row = np.arange(40_000)
    data = gj.group(rows_for(len(row)), {"a": row // 2, "b": np.random.default_rng(0).permutation(row) // 3})
    with pytest.raises(ValueError, match=r"13,3\d\d connected effects outside its largest factor 'a', in 'b'"):
        gj.fit(model_of({"a": 1, "b": 1}), PARAMS, data, max_steps=0)
