# Each target sets up what it needs in .venv.
PYTHON ?= python3
# auto, enabled or disabled: whether to build the CUDA library.
CUDA ?= auto
# How many processes run the tests. With 0, pytest itself does, and can stop in a debugger.
JOBS ?= 2
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/python" -m pip install --quiet
export PATH := $(BIN):$(PATH)

SOURCES := meson.build meson.options pyproject.toml $(shell find csrc kernels python tools -name __pycache__ -prune -o -type f -print)

# The XLA handlers are built if jaxlib is there. The demo alone does not need that download.
XLA := $(if $(filter-out demo,$(or $(MAKECMDGOALS),install)),.venv/group-xla)

.PHONY: install demo test test-c test-hosts check-c check-cuda check-package check-newest check-tpu fuzz gpu bench lint clean
.PRECIOUS: .venv/group-%

install: .venv/installed

demo: install .venv/group-demo
	python -m examples.demo $(ARGS)

# PyTorch's threads would otherwise spin on the cores of the other processes.
test: test-c install .venv/group-test
	OMP_WAIT_POLICY=passive python -m pytest --numprocesses $(JOBS) --dist loadfile $(ARGS)

test-c: .venv/group-build
	meson setup --reconfigure build/test-c -Dtests=true -Demulate_cuda=true -Dcuda=disabled
	meson test -C build/test-c --verbose --num-processes 1

# Trains inside other frameworks, which are a large download. tests/hosts/conftest.py turns their telemetry off.
test-hosts: install .venv/group-hosts
	OMP_WAIT_POLICY=passive python -m pytest tests/hosts --numprocesses $(JOBS) --dist loadfile $(ARGS)

# Needs the Debian packages that .ci/run lists.
check-c: .venv/group-build
	tests/c/check.sh $(ARGS)

# Fails if a usual CUDA kernel spills registers. Needs nvcc, and no GPU.
check-cuda: .venv/group-build
	python tests/cuda/check_spills.py

# Builds and installs each kind of package, in environments of its own.
check-package: .venv/group-test
	python -m pytest --confcutdir=tests/packaging tests/packaging --numprocesses $(JOBS) --dist loadfile $(ARGS)

# Installs from source on the newest Python, NumPy and JAX, and tests there. Needs micromamba.
check-newest: .venv/created
	python tests/packaging/newest.py --numprocesses $(JOBS) --dist loadfile $(ARGS)

# ARGS="20 7" tries 20 times as many inputs, from the seed 7. Needs clang and its sanitizer runtimes.
fuzz: install .venv/group-test
	tests/fuzz/run.sh $(ARGS)

# Uses the PyTorch, CuPy and JAX that $(PYTHON) has. With no GPU, it downloads wheels for an offline GPU machine.
gpu:
	$(PYTHON) tests/cuda/run_on_gpu.py $(ARGS)

# Compiles for TPUs, and needs none. libtpu is built for x86-64 Linux only.
check-tpu: install .venv-tpu/installed
	.venv-tpu/bin/python -m pytest --confcutdir=tests/tpu tests/tpu $(ARGS)

bench: install .venv/group-test .venv/bench
	python bench/run.py $(ARGS)

lint: install .venv/group-test .venv/group-lint
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	clang-format --dry-run --Werror $$(find csrc tests bench examples -name '*.[ch]' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

clean:
	rm -rf .venv .venv-tpu build

# Debian's Python has no ensurepip without python3-venv, but another pip can fill in.
.venv/created:
	$(PYTHON) -m venv .venv || { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python .venv/bin/python install pip; }
	$(PIP) 'pip>=25.1'
	touch $@

.venv/group-%: pyproject.toml .venv/created
	$(PIP) --group $*
	touch $@

.venv/bench: bench/requirements.txt .venv/group-test
	$(PIP) -r $<
	touch $@

# Stands for the last value of CUDA, so that another one rebuilds.
.venv/cuda-%: .venv/created
	rm -f .venv/cuda-*
	touch $@

# A real install, not an editable one, so that the tests see what users get.
.venv/installed: .venv/group-build $(XLA) .venv/cuda-$(CUDA) $(SOURCES)
	$(PIP) --no-build-isolation --no-deps --force-reinstall -Cbuild-dir=build/python -Csetup-args=-Dcuda=$(CUDA) .
	touch $@

# libtpu is kept out of .venv, where JAX would load it. This environment borrows fusestep from there, and its
# interpreter takes the settings that keep libtpu offline as it starts, before libtpu is even installed.
SITE_OF = $$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
.venv-tpu/installed: tests/tpu/requirements.txt tests/tpu/libtpu_offline.py .venv/created
	python -m venv --clear --without-pip .venv-tpu
	cp tests/tpu/libtpu_offline.py "$(call SITE_OF,.venv-tpu)"
	echo 'import libtpu_offline' > "$(call SITE_OF,.venv-tpu)/libtpu_offline.pth"
	python -m pip --python .venv-tpu/bin/python install --quiet -r $<
	echo "$(call SITE_OF,.venv)" > "$(call SITE_OF,.venv-tpu)/fusestep.pth"
	touch $@
