"""Reads and writes file formats: TFRecord, `tf.train.Example`, arrays, tables and JSON."""
