# Each target makes the virtual environment that it needs, and rebuilds the extension when its sources change.
export PIP_DISABLE_PIP_VERSION_CHECK = 1
unexport PYTHONDONTWRITEBYTECODE
PYTHON ?= python3
MINIMUM_PYTHON ?= python3.11
CXX ?= c++
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find native -type f)
HEAVY_INPUTS := .venv-test/frameworks .venv-test/compat/installed .venv-test/torchtitan/installed

.PHONY: demo test test-heavy test-minimum test-all test-gpu lint lock bench fuzz tools clean

demo: .venv-demo/built
	.venv-demo/bin/feedline demo $(FOLDER)

test: lint .venv-test/tokenizers-1/installed
	.venv-test/bin/pytest -n 2 -m "not heavy" $(ARGS)

test-heavy: .venv-test/built $(HEAVY_INPUTS)
	.venv-test/bin/pytest -n 2 -m heavy $(ARGS)

test-minimum: .venv-minimum/built
	.venv-minimum/bin/pytest -n 2 $(ARGS)

test-all: lint $(HEAVY_INPUTS) .venv-test/tokenizers-1/installed .venv-minimum/built
	.venv-test/bin/pytest -n 2 $(ARGS)
	$(MAKE) test-minimum

# The CUDA tests skip without a GPU, which here must not pass for success.
test-gpu: .venv-gpu/built .venv-gpu/requirements
	.venv-gpu/bin/feedline doctor
	@.venv-gpu/bin/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU.")'
	.venv-gpu/bin/pytest tests/delivery/test_cuda.py
	.venv-gpu/bin/python -m benchmarks.gpu_wait $(if $(IMAGES),--images "$(IMAGES)") $(ARGS)

lint: .venv-test/built
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

# Keeps each pin that still fits. ARGS=--upgrade renews them all, and ARGS="--upgrade-package NAME" one.
COMPILE = .venv-lock/bin/uv pip compile --quiet --universal --python $(PYTHON) --python-version 3.11 \
	--no-annotate --custom-compile-command "make lock" $(ARGS)
lock: .venv-lock/requirements
	$(PYTHON) requirements/direct.py frameworks > .venv-lock/frameworks.in
	$(PYTHON) requirements/direct.py minimum > .venv-lock/minimum.in
	$(COMPILE) .venv-lock/frameworks.in --output-file requirements/constraints.txt
	$(COMPILE) .venv-lock/minimum.in --output-file requirements/constraints-minimum.txt

bench: .venv-bench/built .venv-bench/requirements .venv-bench/tokenizers-1/installed
	.venv-bench/bin/python -m benchmarks $(if $(IMAGES),--images "$(IMAGES)") $(ARGS)

fuzz: .venv-demo/built
	PYTHON=$(CURDIR)/.venv-demo/bin/python native/image/fuzz/run.sh $(FUZZ_SECONDS)

tools:
	@command -v $(firstword $(CXX)) >/dev/null || { echo "No C++ compiler: run 'sudo apt install g++ libjpeg-dev libdeflate-dev' (macOS: 'xcode-select --install; brew install jpeg-turbo libdeflate')." >&2; exit 1; }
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

# The oldest releases have no wheels for the newest Pythons.
.venv-minimum/pyvenv.cfg: | tools
	@$(MINIMUM_PYTHON) -c '' || { echo "The minimum versions are tested on Python 3.11: run 'make MINIMUM_PYTHON=path/to/python3.11 ...'." >&2; exit 1; }
	$(MINIMUM_PYTHON) -m venv $(@D) || { rm -rf $(@D); exit 1; }

# Installs the list that direct.py calls $(1), at the versions in the rule's first prerequisite.
LISTS := pyproject.toml requirements/test.txt requirements/direct.py
define install_locked
$(@D)/bin/python requirements/direct.py $(1) --check $< > $@.in
$(@D)/bin/pip install --quiet --constraint $< --requirement $@.in
touch $@
endef

.venv-test/requirements: requirements/constraints.txt $(LISTS) | .venv-test/pyvenv.cfg
	$(call install_locked,test)

.venv-test/frameworks: requirements/constraints.txt requirements/frameworks.txt .venv-test/requirements
	$(call install_locked,frameworks)

# .venv-ENV/NAME/ holds requirements/NAME.txt without its dependencies, for packages that do not fit into the
# environment itself: Transformers needs tokenizers 0.x, for example. Tests and benchmarks put the folder on the path.
.SECONDEXPANSION:
%/installed: requirements/$$(*F).txt | $$(*D)/pyvenv.cfg
	rm -rf $(@D)
	$(*D)/bin/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

.venv-minimum/requirements: requirements/constraints-minimum.txt $(LISTS) | .venv-minimum/pyvenv.cfg
	$(call install_locked,minimum)

# pip does not apply --constraint to an isolated build, so these build with the pinned tools that they hold.
.venv-test/built .venv-minimum/built: %/built: $(BUILD_INPUTS) %/requirements | tools
	$*/bin/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

clean:
	rm -rf .venv-* build dist wheelhouse
