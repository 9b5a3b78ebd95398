"""A model's files, tokenizer and forward pass. Only the forward passes need torch."""
