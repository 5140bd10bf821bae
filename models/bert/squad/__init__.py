"""Fine-tuning BERT to answer questions, as in SQuAD."""
