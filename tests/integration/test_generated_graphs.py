"""A quick sample of the seeded networks in tests/generators/graphs."""

from tests.support.processes import python


def test_exports_match_the_inference_graphs():
    ran = python("tests.generators.graphs", "--seeds=0:24").ok()
    assert ran.output.count(" match ") >= 22


def test_a_wrong_export_is_noticed():
    ran = python("tests.generators.graphs", "--seeds=0", "--sabotage=batch_norm")
    ran.fails("1 wrong", status=1)
