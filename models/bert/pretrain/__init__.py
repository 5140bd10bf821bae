"""BERT and ALBERT pretraining: the training job, and the creation of its TFRecords."""
