"""`tf.contrib.seq2seq` and `legacy_seq2seq`, with the variable names of old checkpoints."""
