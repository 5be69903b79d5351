import networkx as nx
from hypothesis import given
from hypothesis import strategies as st

from slimbayes.dag.bitsets import list_members, merge_overlapping, to_bitset


@given(st.lists(st.sets(st.integers(0, 80), min_size=1, max_size=4), max_size=25))
def test_merged_sets_are_the_connected_components(sets):
    graph = nx.Graph()
    for members in sets:
        nx.add_path(graph, members)
    expected = {tuple(sorted(component)) for component in nx.connected_components(graph)}
    assert {list_members(union) for union in merge_overlapping(map(to_bitset, sets))} == expected
