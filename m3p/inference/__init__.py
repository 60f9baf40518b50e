"""Using a trained model: the Python API and the photo index. Nothing here imports Lightning or DeepSpeed."""
