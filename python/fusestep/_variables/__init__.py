"""Private: TensorFlow's variables and the optimizer of transformers 2.9.1, on NumPy arrays and the engine."""
