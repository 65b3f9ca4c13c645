"""Fast sampling: prediction forecasting on any model, and masked-token sampling with a KV cache on transformers."""
