"""Compare values and gradients of operators with JAX and PyTorch. Needs `pip install -e '.[bench]'`.

Each `check_*` function of a module in peers/ yields (label, fei's array, the peer's array).
Run it with FEI_KERNELS=0 too, for the plain path.
"""

import argparse
import importlib
import pkgutil
import sys

import numpy as np
import peers

SUBJECTS = [module.name for module in pkgutil.iter_modules(peers.__path__)]
TOLERANCE = 1e-4  # of the peer's largest magnitude


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    finite = np.isfinite(theirs)
    if ours.shape != theirs.shape or not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    return np.abs(ours[finite] - theirs[finite]).max(initial=0) / (np.abs(theirs[finite]).max(initial=0) or 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=f"of {', '.join(SUBJECTS)} (default: all)")
    failed = total = 0
    for subject in parser.parse_args().subjects or SUBJECTS:
        module = importlib.import_module(f"peers.{subject}")
        for check in [value for name, value in vars(module).items() if name.startswith("check_")]:
            for label, ours, theirs in check():
                error = difference(ours, theirs)
                agrees = error <= TOLERANCE
                print(f"{'ok  ' if agrees else 'FAIL'} {error:8.1e}  {subject}: {label}", flush=True)
                failed, total = failed + (not agrees), total + 1
    print(f"{total - failed} of {total} agree")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
