# Every target does its own set-up, in .venv and .tools. PYTHON=3.13 overrides .python-version.
PYTHON_ENV := scripts/python-env.sh
OLDEST_PYTHON := 3.12
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1
# uv installs no bytecode. Without a cache, each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

# A file stays in one process, so that its servers start once. Threads of torch would fight the other processes.
WORKERS := --numprocesses=logical --maxprocesses=4 --dist=loadfile
PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest $(WORKERS)
QUICK := --quick -m "not sweep and not model and not heavy"
COVERAGE := --cov=tailrace.parsing --cov-branch --cov-report=term-missing:skip-covered --cov-fail-under=100
SLOW_TO_START := tests/engines $(wildcard tests/inspector/test_page*.py) tests/operations tests/cli/test_serve.py tests/server/test_processes.py tests/store/test_processes.py tests/test_install.py

.PHONY: serve test test-quick test-oldest test-all test-compiled lint bench scaling fuzz fuzz-schemas

serve: .venv/engine
	$(BIN)/tailrace serve $(ARGS)

# Coverage slows Python several times, so only the parser's own tests pay for it. A real model gets every core to itself.
test: lint test-oldest
	$(PARALLEL) tests/parsing -m covered $(COVERAGE)
	$(PARALLEL) -m "not covered and not model and not heavy" $(DEPTH)
	$(BIN)/pytest -m "model and not heavy" $(DEPTH)

test-quick: .venv/dev
	$(PARALLEL) $(QUICK) $(addprefix --ignore=,$(SLOW_TO_START)) $(ARGS)

# The base package and the server, with no engine, on the oldest supported Python.
test-oldest: .tools/oldest/installed
	.tools/oldest/bin/pytest $(WORKERS) $(QUICK) $(addprefix --ignore=,$(SLOW_TO_START)) \
		$(addprefix tests/,parsing dialects dialect_detection templates repair apis server store)

# On Linux, MLX comes with a BLAS so slow that an image takes minutes. Only its own tests get a faster one.
FAST_BLAS := $(if $(filter Linux,$(shell uname)),.tools/openblas/lib/libopenblas.so.0)

test-all: DEPTH := --exhaustive
test-all: test test-compiled scaling $(FAST_BLAS)
	$(BIN)/pytest -m heavy -k "not mlx" $(DEPTH)
	LD_PRELOAD=$(abspath $(FAST_BLAS)) $(BIN)/pytest -m heavy -k mlx $(DEPTH)

test-compiled: .venv/dev .tools/compiled
	PYTHONPATH=.tools/compiled $(BIN)/python -c 'import tailrace.parsing.scanner as scanner; assert not scanner.__file__.endswith(".py")'
	PYTHONPATH=.tools/compiled $(PARALLEL) tests/parsing tests/dialects tests/dialect_detection

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev .tools/peers-compiled .tools/smg/installed
	HF_HUB_ETAG_TIMEOUT=600 .tools/peers/bin/python benchmarks/peers/compare.py
	$(BIN)/python benchmarks/long_reply.py
	$(BIN)/python benchmarks/render_server.py .tools/peers/lib/python*/site-packages/vllm/vllm-rs
	$(BIN)/python benchmarks/relay.py --smg .tools/smg/bin/smg
	$(BIN)/python benchmarks/features.py

scaling: .venv/dev
	$(BIN)/python benchmarks/scaling.py

fuzz: .tools/fuzz/installed
	.tools/fuzz/bin/python -m tests.fuzz -max_total_time=600 -max_len=48 -timeout=10

fuzz-schemas: .venv/dev
	$(BIN)/python -m tests.structured_output.fuzz --seconds 600

.venv/engine: pyproject.toml .python-version
	$(PYTHON_ENV) create_venv .venv $(PYTHON)
	$(PYTHON_ENV) install_packages .venv --editable ".[transformers]"
	touch $@

.venv/dev: .venv/engine
	$(PYTHON_ENV) install_packages .venv --editable ".[transformers,gguf,mlx,dev]"
	$(PYTHON_ENV) install_packages .venv --no-deps "mlx-vlm>=0.8.6,<0.9"  # without its audio, video and training packages
	touch $@

.tools/oldest/installed: pyproject.toml
	$(PYTHON_ENV) create_venv $(@D) $(OLDEST_PYTHON)
	$(PYTHON_ENV) install_packages $(@D) --editable ".[server,test]"
	touch $@

# atheris has no build for Python 3.15.
.tools/fuzz/installed: pyproject.toml
	$(PYTHON_ENV) create_venv $(@D) 3.14
	$(PYTHON_ENV) install_packages $(@D) --editable ".[test]" atheris
	touch $@

# From a copy, since mypyc leaves its modules beside the source, where they would hide later edits.
# An extension module loads only in the Python version that built it, so the peers' environment has its own build.
.tools/compiled: COMPILE_VENV := .venv
.tools/compiled: .venv/engine
.tools/peers-compiled: COMPILE_VENV := .tools/peers
.tools/peers-compiled: .tools/peers
.tools/compiled .tools/peers-compiled: $(shell find src -name '*.py')
	rm -rf $@ $@-source && mkdir -p $@-source
	cp -R src pyproject.toml README.md LICENSE $@-source
	HATCH_BUILD_HOOK_ENABLE_MYPYC=1 $(PYTHON_ENV) install_packages $(COMPILE_VENV) --no-deps --target $@ ./$@-source

.tools/openblas/lib/libopenblas.so.0:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/openblas --override-channels --channel conda-forge 'libopenblas=*=*pthreads*'

.tools/smg/installed:
	$(PYTHON_ENV) create_venv $(@D) $(PYTHON)
	$(PYTHON_ENV) install_packages $(@D) smg==1.13.0
	touch $@

.tools/peers: benchmarks/peers/requirements.txt
	bash benchmarks/peers/install.sh $@
	touch $@
