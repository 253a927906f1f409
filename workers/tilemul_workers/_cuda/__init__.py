"""The GPU device. Only `driver.py` and `compiler.py` need NVIDIA's packages, and they load late."""
