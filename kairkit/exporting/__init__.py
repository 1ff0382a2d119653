"""ONNX, int8 and safetensors."""
