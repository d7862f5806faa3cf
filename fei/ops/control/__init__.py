"""Control flow: `scan`, `cond` and `while_loop`. Their gradients are in `fei/passes/control_flow_grad.py`."""
