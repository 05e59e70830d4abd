from tests.lowering.op_table import PAGE, current_page


def test_the_op_table_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "run: python -m tests.lowering.op_table"
