"""Files for sherpa-onnx, and the proof that they hear what the checkpoint hears."""
