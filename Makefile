PYTHON ?= python3
VENV := $(CURDIR)/.venv
PY := $(VENV)/bin/python
NATIVE := setup.py $(shell find sharedmem/_native qnn_exec/_native -type f)

WHEELS := $(addprefix wheel-,manylinux_2_27_x86_64 manylinux_2_27_aarch64 win_amd64 win_arm64)

.PHONY: wheels $(WHEELS)
.PHONY: demo test test-models test-slow test-media test-onnx test-onnx-sample fuzz test-sanitizers test-vm test-aarch64 test-windows test-windows-sample test-older-qnn test-install test-free-threaded lint docs bench dist clean

demo: $(VENV)/built
	$(VENV)/bin/qnn-exec demo

test: $(VENV)/developing
	$(PY) -m pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

test-models: $(VENV)/developing
	$(PY) -m pytest -q tests/models

test-media: $(VENV)/gi
	$(PY) -m pytest -q tests/media

test-slow: $(VENV)/developing
	$(PY) -m pytest -q -rP --show-capture=stdout tests/slow

test-onnx: $(VENV)/developing
	$(PY) tests/onnx_nodes/survey.py

test-onnx-sample: $(VENV)/developing
	$(PY) -m pytest -q tests/onnx_nodes tests/fuzz

fuzz: $(VENV)/developing
	$(PY) tests/fuzz/fuzz.py $(FUZZ)

test-sanitizers: $(VENV)/developing
	bash tests/platforms/sanitizers.sh $(PY)

test-vm: $(VENV)/gi
	bash tests/platforms/vm.sh $(PY) $(TESTS)

test-aarch64: wheel-manylinux_2_27_aarch64
	bash tests/platforms/aarch64.sh $(PY)

test-windows: wheel-win_amd64
	bash tests/platforms/windows.sh $(PY) $(TESTS)

test-windows-sample: wheel-win_amd64
	bash tests/platforms/windows.sh $(PY) @tests/platforms/core.txt @tests/platforms/windows_sample.txt

test-older-qnn: $(VENV)/developing
	bash tests/platforms/older_qnn.sh $(PY)

test-install: dist wheel-manylinux_2_27_x86_64
	bash tests/platforms/install.sh $(PY)

test-free-threaded: dist
	bash tests/platforms/free_threaded.sh $(PY)

lint: $(VENV)/developing
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(VENV)/bin/clang-format --dry-run --Werror $(shell find sharedmem qnn_exec tests bench -name "*.[ch]")
	$(PY) -m mypy

docs: $(VENV)/developing
	$(PY) tools/make_reference.py

bench: $(VENV)/developing
	$(PY) -m bench $(BENCH)

dist: $(VENV)/developing
	rm -f dist/*.tar.gz
	$(PY) -m build --quiet --sdist

wheels: $(WHEELS)

$(WHEELS): wheel-%: $(VENV)/developing
	$(PY) tools/build_wheels.py $*

clean:
	rm -rf .venv build dist *.egg-info sharedmem/*.so qnn_exec/*.so */*.pyd qnn_exec/_declarations.py

$(PY):
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml $(NATIVE) | $(PY)
	$(PY) -m pip install --quiet --editable ".[qnn]"
	$(PY) -m compileall -q sharedmem qnn_exec # Each compile starts a process that imports them.
	touch $@

$(VENV)/developing: pyproject.toml | $(VENV)/built
	$(PY) -m pip install --quiet --editable ".[dev]"
	$(PY) -m pip install --quiet --no-deps silero-vad==6.3 # The tests need its models, but not its torchaudio.
	touch $@

# PyGObject has no wheel. Debian's build serves any Python of the same minor version.
$(VENV)/gi: $(VENV)/developing
	$(PY) -c "import gi" 2>/dev/null || ln -sfn /usr/lib/python3/dist-packages/gi $(VENV)/lib/python3*/site-packages/
	$(PY) -c "import gi"
	touch $@
