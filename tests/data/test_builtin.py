import re

from jaxrl.data import builtin


def test_addition_splits_share_no_operand_pair():
    train_pairs, eval_pairs = (
        {frozenset(re.findall(r"\d+", row["prompt"])) for row in builtin.DATA[name]()}
        for name in ("addition", "addition_eval")
    )
    assert len(eval_pairs) > 30
    assert not train_pairs & eval_pairs
