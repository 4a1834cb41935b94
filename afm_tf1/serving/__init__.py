"""Deployment: an HTTP server, and exports to SavedModel and ONNX that take raw columns."""
