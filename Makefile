PYTHON ?= python3.12
BIN := .venv/bin
# With a GPU, the full TensorRT is installed too, and is then the one used.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,tensorrt)

.PHONY: demo serve test lint

demo: .venv/serving
	$(BIN)/tidehorn demo

serve: .venv/serving
	$(BIN)/tidehorn serve

# Tests often wait for a server to start or stop, so there is one more worker than CI has cores.
test: .venv/developing
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo 'Triton needs Python 3.12. Install it with pyenv or conda, or set PYTHON.'; exit 1; }
	$(PYTHON) -m venv .venv

.venv/serving: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[gateway,triton$(GPU)]'
	touch $@

.venv/developing: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev$(GPU)]'
	touch $@ .venv/serving
