"""The compiled kernels for logits in main memory."""
