"""The Open Inference Protocol's messages, with Triton's binary tensors. Each stored matrix is a model."""
