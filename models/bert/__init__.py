"""BERT and ALBERT: the network, tokenizers, pretraining, and three kinds of fine-tuning."""
