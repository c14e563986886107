"""Tensors of NumPy, torch and CuPy: how they are pickled, and which streams they use."""
