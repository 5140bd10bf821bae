"""A quick sample of the generated models, on which harness must agree with a plain Estimator."""

import pytest

from tests.support.processes import python

pytestmark = pytest.mark.ranks


def generate(*arguments):
    pytest.importorskip("tf_slim")
    return python("tests.generators.models", *arguments)


def test_a_sample_matches():
    generate("--seeds=1,6").ok().says("2 seeds: 2 match")


def test_what_follows_the_update_reads_the_new_weights_of_an_rnn():
    parts = ("encoder=static_rnn", "afterwards=clip_weights", "average=after")
    generate("--seeds=0", "--simplest", "--parts", *parts).ok().says("1 match")


def test_untrained_state_gradient_noise_validations_tables_and_an_input_fn_that_returns_tensors():
    parts = ("layer=spectral_norm", "state=centers", "updates=state_last", "gradients=noisy")
    parts += ("encoder=feature_columns", "initialization=local_init_op")
    parts += ("returns=one_shot_iterator", "validation=yes", "accumulation=2")
    generate("--seeds=0", "--simplest", "--parts", *parts).ok().says("1 match")


def test_listed_files_a_string_variable_and_a_clipped_lookup_that_fails_on_empty_sequences():
    parts = ("source=tfrecords", "state=odd_types", "encoder=sparse_lookup")
    parts += ("clipping=norm", "accumulation=2")
    generate("--seeds=0", "--simplest", "--parts", *parts).ok().says("1 match")


def test_a_planted_fault_is_found():
    halving = "--train_flag=--post_allreduce_callbacks=tests.support.plain_code:halved"
    result = generate("--seeds=0", "--simplest", halving)
    result.fails("one_rank checkpoint: head is off by", "1 wrong", status=1)
