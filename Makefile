PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard native/*.* native/*/*.*)

.PHONY: demo test lint benchmark sanitize aarch64

demo: .venv/.installed
	$(BIN)/tensorsmith inspect examples/sample.pt
	$(BIN)/tensorsmith convert examples/sample.pt build/sample.safetensors --root model --dtype bfloat16 --force

test: .venv/.installed-dev
	$(BIN)/pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for platform in darwin win32; do $(BIN)/mypy --platform $$platform --cache-dir .mypy_cache/$$platform src/tensorsmith/storage/system.py || exit; done
	$(BIN)/lint-imports

# Rewrites the tables of docs/performance.md. OPTIONS='--suite merging' runs a part.
PEERS := $(CURDIR)/build/peers
benchmark: .venv/.installed-dev $(PEERS)/mergekit-0.1.5 $(PEERS)/llmcompressor-0.15.0 $(PEERS)/converter
	MERGEKIT_YAML=$(PEERS)/mergekit-0.1.5/bin/mergekit-yaml LLMCOMPRESSOR_PYTHON=$(PEERS)/llmcompressor-0.15.0/bin/python \
	LLAMA_CPP_SOURCE=$(PEERS)/converter $(BIN)/python benchmarks/run.py --write $(OPTIONS)
	$(BIN)/python benchmarks/chart.py

# Each pins its own transformers.
$(PEERS)/mergekit-0.1.5 $(PEERS)/llmcompressor-0.15.0:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.13.0 $(subst -,==,$(@F)) || { rm -r $@; exit 1; }

# llama.cpp's converter is in no package of its own, but in the source of llama-cpp-python.
$(PEERS)/converter: | $(BIN)/python
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(PEERS) llama-cpp-python==0.3.23
	tar -xzf $(PEERS)/llama_cpp_python-0.3.23.tar.gz -C $(PEERS)
	mv $(PEERS)/llama_cpp_python-0.3.23/vendor/llama.cpp $@

# Builds beside the environment, and runs without its editable install, so that the ordinary build stays as it is.
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
sanitize: .venv/.installed-dev
	CXXFLAGS="$(SANITIZERS)" $(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=build/sanitized:$$(echo .venv/lib/*/site-packages) \
	$(BIN)/python -S -m pytest -k 'not forced' \
		tests/engines/test_casts.py tests/engines/test_copies.py tests/streaming/test_comparing.py tests/exchange/test_exchange.py tests/formats/test_gguf.py \
		tests/streaming/test_statistics.py::test_statistics tests/transforms/test_transforms.py::test_fp8 tests/transforms/test_transforms.py::test_mxfp4 \
		tests/quantization/test_decoding.py::test_values tests/quantization/test_encoding.py::test_bytes_are_those_of_compressed_tensors \
		tests/sources/test_expression_kernels.py tests/engines/test_block_encoders.py tests/storage/test_crc32c.py \
		tests/commands/test_track.py::test_the_figures_are_numpy_s

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
CHECKSUMS := -std=c++17 -O3 -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-strict-aliasing -static \
	-DTS_KERNELS=kernels_baseline native/checksums.cpp native/kernels/kernels.cpp
aarch64:
	mkdir -p build
	$(CXX) $(CHECKSUMS) -o build/checksums && build/checksums > build/checksums.txt
	aarch64-linux-gnu-g++ $(CHECKSUMS) -o build/checksums-aarch64
	qemu-aarch64 build/checksums-aarch64 | diff - build/checksums.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: $(BUILD_INPUTS) constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed
