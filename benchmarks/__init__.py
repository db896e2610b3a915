"""Times Tidehorn beside transformers and the hardware's floor. Run `python -m benchmarks --help`."""

import tidehorn  # noqa: F401  (before PyTorch, whose threads it sets up)
