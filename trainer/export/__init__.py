"""Exporting a model to safetensors, ONNX or pt2."""
