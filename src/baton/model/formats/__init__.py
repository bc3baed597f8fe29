"""The file formats of checkpoints. Each lists its tensors as `Stored`, and decodes to `Weight`."""
