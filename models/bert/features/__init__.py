"""`harness.bert_features`: writes BERT's token features or text embeddings to a file."""
