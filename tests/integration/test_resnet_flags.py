"""ResNet's flags whose effect shows only in a run."""


def test_xla_is_left_off_on_a_cpu_where_it_gains_nothing(resnet):
    flags = ("--xla", "--image_size=32", "--num_iter=100000", "--run_iter=0")
    resnet.run(*flags).says("XLA off")
    resnet.run(*flags, "--force_xla").says("XLA on")


def test_dali_flags_warn(resnet):
    result = resnet.attempt("--dali", "--data_idx_dir=idx", "--batch_size=64")
    result.fails("DALI is not used", "--data_dir", "40 training images", "global batch of 64")
