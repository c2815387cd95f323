"""The compute kernels. `backend.py` is their interface, and each folder an implementation."""
