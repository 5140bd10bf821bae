"""Fine-tuning BERT or ALBERT to classify or score texts."""
