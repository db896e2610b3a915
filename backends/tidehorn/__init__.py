"""What runs inside the Triton server."""

import os

# On the CPU, PyTorch's threads take turns with ONNX Runtime's. By default they would spin through the others' turn.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
