"""BERT: its network, pretraining job, tokenizer and records."""
