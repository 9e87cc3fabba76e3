"""Time every feature beside its peer, on one thread: python -m tests.benchmarks [part ...]"""

import os
import sys
from importlib import import_module

PARTS = ("regression", "learning", "startup", "selection", "limited", "instruments", "systems")
PARTS += ("generalized", "nonlinear", "marginal_effects", "jackknife", "harmony", "tables")

os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
parts = sys.argv[1:] or PARTS
sys.argv[1:] = []
for part in parts:
    import_module(f"tests.benchmarks.{part}").main()
