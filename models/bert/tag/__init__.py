"""Fine-tuning BERT or ALBERT to tag each word, as in named entity recognition."""
