"""The backend for the Python API, the command line, training and evaluation."""
