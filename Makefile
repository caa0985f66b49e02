# Every target sets itself up. Needs only python3 and make; uv fetches a newer Python if this one is too old.
PYTHON ?= python3
VENV_PYTHON ?= >=3.11,<3.15
UV := .tools/uv/bin/uv
BIN := .venv/bin
# Generated code demands at least its generator's grpcio and protobuf, so the generator stays old.
# It has no wheel for Python 3.14.
PROTOC := $(UV) tool run --quiet --python '>=3.11,<3.14' --from grpcio-tools==1.71.2 python -m grpc_tools.protoc \
	-Iproto proto/kvstore/v1/kvstore.proto

# Or each of the tests' many processes would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-pinned test-oldest-mlx-lm test-webkit test-newest lint bench agents traces soak sweep upgrades stock-answers stubs lock bytecode

demo: .venv/.run
	$(BIN)/kvstore-cli demo

test: .venv/.dev .tools/mlx-lm-0.31.3 .tools/trl
	$(MAKE) -j2 test-oldest-mlx-lm test-pinned

# While lint runs, the other job compiles the libraries to bytecode, which each of the four workers would do itself.
test-pinned: .tools/mlx-lm-0.31.3 .tools/trl lint
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist loadgroup

test-oldest-mlx-lm: .venv/.dev .tools/mlx-lm-0.31.3
	PYTHONPATH=.tools/mlx-lm-0.31.3 $(BIN)/pytest -q tests/integration/test_codecs.py

# The dashboard's tests in Safari's engine. Linux only: it needs the packages webkit2gtk-driver, xvfb and xauth.
test-webkit: .venv/.dev
	TEST_BROWSER=webkit xvfb-run -a -s '-screen 0 1400x1000x24' $(BIN)/pytest tests/integration/test_dashboard_*.py

# It upgrades .venv past the pins, so delete that afterwards.
test-newest: .venv/.dev .tools/trl
	$(UV) pip install -q --python $(BIN)/python --upgrade mlx mlx-lm mlx-vlm llguidance transformers
	ALLOW_UNTESTED_MLX_VLM=1 $(BIN)/pytest -n 4 --dist loadgroup
	ALLOW_UNTESTED_MLX_VLM=1 $(MAKE) sweep

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	rm -rf build/stubs && mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/kvstore/v1 kvstore/v1

bench: bytecode
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(ARGS)

# Linux only: each agent runs in a network namespace. It needs npm.
agents: bytecode .tools/agents/node_modules .tools/mlx-lm-0.31.3 .tools/vllm-mlx-server .tools/trl
	PYTHONPATH=tests:benchmarks $(BIN)/python -m agents $(ARGS)

traces: bytecode
	PYTHONPATH=tests $(BIN)/python benchmarks/traces.py $(ARGS)

soak: bytecode
	PYTHONPATH=tests $(BIN)/python benchmarks/soak.py $(ARGS)

sweep: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m sweep $(ARGS)

EARLIER := $(addprefix .tools/earlier/,mlx-lm@0.31.3 mlx-lm@0.32.0 mlx-lm@0.32.1 mlx-vlm@0.7.10 mlx-vlm@0.7.12)

upgrades: .venv/.dev $(EARLIER)
	PYTHONPATH=tests $(BIN)/python -m sweep.upgrades $(EARLIER) $(ARGS)

stock-answers: .venv/.dev
	$(BIN)/pytest --record-stock-answers $(patsubst %,tests/integration/test_%.py,differential scheduler claims cold_runs)

# So that no benchmark times a first import.
bytecode: .venv/.dev
	$(UV) pip install -q --compile-bytecode --python $(BIN)/python -r requirements/dev.txt
	$(BIN)/python -m compileall -q kvstore daemon client tests/*.py

stubs: .venv/.run
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.

lock: $(UV)
	$(UV) pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml -o requirements/run.txt
	$(UV) pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --extra s3 --extra vlm --group dev -c requirements/run.txt -o requirements/dev.txt

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install -q uv==0.14.0

.venv/.run: requirements/run.txt pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --python '$(VENV_PYTHON)' .venv
	$(UV) pip install -q --python $(BIN)/python -r requirements/run.txt -e .
	touch $@

.venv/.dev: requirements/dev.txt .venv/.run
	$(UV) pip install -q --python $(BIN)/python -r requirements/dev.txt
	touch $@

.tools/mlx-lm-0.31.3: | .venv/.run
	$(UV) pip install -q --python $(BIN)/python --no-deps --target $@ mlx-lm==0.31.3 vllm-mlx==0.6.0

.tools/vllm-mlx-server: | .venv/.run
	$(UV) pip install -q --python $(BIN)/python --target $@ jsonschema==4.26.0

.tools/agents/node_modules: benchmarks/agents/package.json
	mkdir -p $(@D) && cp $< $(@D)
	cd $(@D) && npm install --silent --ignore-scripts --no-audit --no-fund
	touch $@

.tools/earlier/%: | .venv/.run
	$(UV) pip install -q --compile-bytecode --python $(BIN)/python --no-deps --target $@ $(subst @,==,$*)

# The tests read real chat templates from it.
.tools/trl: | .venv/.run
	$(UV) pip install -q --python $(BIN)/python --no-deps --target $@ trl==1.21.0
