"""File formats: TFRecord, `tf.train.Example`, arrays, tables and JSON."""
