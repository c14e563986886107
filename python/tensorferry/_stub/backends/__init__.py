"""The built-in model backends. Each is a Python-based backend in Triton's sense: a folder whose
`model.py` has a `TritonPythonModel`.

A backend writes a `Runner`, which loads its kind of file and runs it. `base` does the rest: it
completes and checks the config, joins the requests of a batch, and splits the results.
"""
