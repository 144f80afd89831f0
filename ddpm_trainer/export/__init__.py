"""Private. Models for other people and other tools: the formats, the ONNX graph and the model card."""
