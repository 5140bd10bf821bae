"""BERT and ALBERT: the network, tokenizers, pretraining, and fine-tuning for three kinds of
task.
"""
