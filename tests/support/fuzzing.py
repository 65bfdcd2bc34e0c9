"""Valid input with a few things changed, which gets further into a parser than noise does."""

import copy

from hypothesis import strategies as st

_ODD = [0, -1, 1, 2**31, 2**63, 10**30, 1e308, "", ".", "..", "/", "\0", "\ud800", "x" * 5000]
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=5) | st.sampled_from(_ODD),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def altered_json(draw, document):
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        if places := list(_places(document)):
            parent, key = places[draw(st.integers(0, len(places) - 1))]
            if draw(st.integers(0, 4)):
                parent[key] = draw(json_values)
            else:
                del parent[key]
    return document


@st.composite
def altered_bytes(draw, content, pieces=()):
    content, inserts = bytearray(content), st.binary(max_size=4)
    inserts |= st.sampled_from([b"", b"\0", b"\xff" * 4, *pieces])
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(content)))
        content[start : start + draw(st.integers(0, 8))] = draw(inserts)
    return bytes(content)
