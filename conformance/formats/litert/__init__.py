"""LiteRT, whose models are .tflite files."""
