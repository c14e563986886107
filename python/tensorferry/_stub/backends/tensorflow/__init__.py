"""The backend for TensorFlow's SavedModels."""
