"""The parts of real_gpu.py."""
