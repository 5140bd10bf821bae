"""BERT and ALBERT pretraining: the masked-LM job, and the making of its records."""
