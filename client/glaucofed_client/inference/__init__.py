"""Disc localization, prediction, Grad-CAM and ONNX export. These modules do not use the crop cache."""
