from gpumem_exporter.model.xids import XIDS


def test_no_xid_is_of_two_kinds():
    listed = [xid for numbers in XIDS.values() for xid in numbers]
    assert len(listed) == len(set(listed))
