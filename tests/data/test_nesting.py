import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.data.nesting import parse_literal


@given(st.lists(st.text("ab'\" {}\\\n,"), min_size=1, max_size=4))
def test_parse_literal_inverts_numpy_printing(texts):
    for value in (texts, [{"content": text} for text in texts]):
        assert parse_literal(str(np.array(value, dtype=object))) == value
