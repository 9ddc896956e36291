"""The operations for logits on a GPU or another accelerator."""
