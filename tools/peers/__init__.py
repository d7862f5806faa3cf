"""What JAX and PyTorch compute for fei's operators. compare_operators.py runs each module's `check_*` functions."""
