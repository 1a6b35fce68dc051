# Each target makes the virtual environment that it needs, and rebuilds the extension when its sources change.
export PIP_DISABLE_PIP_VERSION_CHECK = 1
unexport PYTHONDONTWRITEBYTECODE
PYTHON ?= python3
CXX ?= c++
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find native -type f)

.PHONY: demo test test-all lint bench fuzz tools clean

demo: .venv-demo/built
	.venv-demo/bin/feedline demo $(FOLDER)

test: lint
	.venv-test/bin/pytest -n 2 -m "not heavy" $(ARGS)

test-all: lint .venv-test/frameworks
	.venv-test/bin/pytest -n 2 $(ARGS)

lint: .venv-test/built .venv-test/requirements
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/built .venv-bench/requirements
	.venv-bench/bin/python -m benchmarks $(if $(IMAGES),--images "$(IMAGES)") $(ARGS)

fuzz: .venv-demo/built
	PYTHON=$(CURDIR)/.venv-demo/bin/python native/image/fuzz/run.sh $(FUZZ_SECONDS)

tools:
	@command -v $(firstword $(CXX)) >/dev/null || { echo "No C++ compiler: run 'sudo apt install g++ libjpeg-dev' (macOS: 'xcode-select --install; brew install jpeg-turbo')." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo "feedline needs Python 3.11 or later: run 'make PYTHON=python3.12 ...'." >&2; exit 1; }

.PRECIOUS: .venv-%/pyvenv.cfg
.venv-%/pyvenv.cfg: | tools
	$(PYTHON) -m venv .venv-$* || { rm -rf .venv-$*; exit 1; }

.venv-%/built: $(BUILD_INPUTS) | .venv-%/pyvenv.cfg tools
	.venv-$*/bin/pip install --quiet --editable .
	touch $@

.venv-%/requirements: requirements/%.txt | .venv-%/pyvenv.cfg
	.venv-$*/bin/pip install --quiet --requirement $<
	touch $@

.venv-test/frameworks: requirements/frameworks.txt .venv-test/requirements
	.venv-test/bin/pip install --quiet --requirement $<
	touch $@

clean:
	rm -rf .venv-* build dist wheelhouse
