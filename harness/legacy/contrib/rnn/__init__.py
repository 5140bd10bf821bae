"""`tf.contrib.rnn` and `tf.contrib.cudnn_rnn`, with the variable names of old checkpoints."""
