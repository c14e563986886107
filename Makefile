# Every target sets up what it needs, in .venv and target/. It takes Rust, Python 3.11 or later
# with its venv module, and a C compiler.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin

export VIRTUAL_ENV := $(VENV)
export PYO3_PYTHON := $(BIN)/python
# maturin refuses to choose between two environments.
unexport CONDA_PREFIX

.PHONY: demo test test-quick test-rust test-python test-cuda test-vulkan test-parity
.PHONY: test-ray test-wheel test-release test-versions test-aarch64 fake-driver
.PHONY: docs soak fuzz lint check-layers check-licences bench build wheel wheels gpu-bundle header clean
.PRECIOUS: $(VENV)/has-%

# It installs the package without its server, which `make build` adds.
demo: $(VENV)/has-build
	$(BIN)/maturin develop --locked --profile demo --no-default-features
	$(BIN)/tensorferry demo

test: test-rust test-python test-cuda test-vulkan

# Most tests wait for other processes, so three at a time keep two cores busy.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile

# It installs a debug build, which is quick to make again after an edit.
test-quick: $(VENV)/has-build $(VENV)/has-test
	cargo test --locked --workspace --exclude tensorferry-python --lib -- --skip tests::crashes --skip tests::kills
	cargo build --locked --package tensorferry-sim
	$(BIN)/maturin develop --locked
	$(PYTEST) tests/ipc tests/mp tests/parity $(addprefix tests/serving/test_,clients.py execute.py ensembles.py)

test-rust:
	cargo test --locked --workspace --exclude tensorferry-python

test-python: build $(VENV)/has-test $(VENV)/has-lint
	cargo build --locked --package tensorferry-sim --package tensorferry-example-plugin
	$(PYTEST)

# The CUDA backend over the fake driver. Its Rust tests are part of test-rust.
FAKE_DRIVER := $(CURDIR)/target/fake-cuda
ON_FAKE_CUDA := env -u CUDA_VISIBLE_DEVICES LD_LIBRARY_PATH=$(FAKE_DRIVER)$(LD_LIBRARY_PATH:%=:%) TENSORFERRY_TEST_DRIVER=fake
fake-driver:
	cargo build --locked --package tensorferry-fake-cuda --package tensorferry-sim
	mkdir -p $(FAKE_DRIVER)
	for name in libcuda libnvidia-ml; do ln -sf ../debug/libfake_cuda.so $(FAKE_DRIVER)/$$name.so.1; done

test-cuda: build fake-driver $(VENV)/has-test
	$(ON_FAKE_CUDA) $(BIN)/tensorferry check-plugin cuda
	$(ON_FAKE_CUDA) $(PYTEST) tests/cuda tests/portable --device cuda

# A wheel and one script, for an offline machine with a GPU. See docs/reference/cuda.md.
gpu-bundle: $(VENV)/has-build
	rm -rf dist/gpu-bundle target/gpu-bundle
	$(BIN)/maturin build --locked --release --out dist/gpu-bundle
	$(BIN)/pip install --quiet --no-compile --target target/gpu-bundle/site pytest pytest-timeout
	cp -r --parents pyproject.toml tests benches/*.py target/gpu-bundle
	cp tests/cuda/bundle.py target/gpu-bundle/__main__.py
	$(BIN)/python -m zipapp target/gpu-bundle --compress --output dist/gpu-bundle/check.pyz

test-vulkan: build $(VENV)/has-test
	PATH="$(BIN):$$PATH" plugins/vulkan/run-tests

# Compares `tensorferry serve` with the real tritonserver, which it installs under target/, and
# records Triton's answers afresh. test-python compares with that record.
test-parity: build $(VENV)/has-test
	rm -f tests/parity/recorded/*.json
	TENSORFERRY_TEST_TRITON=real $(BIN)/pytest tests/parity

# Ten minutes of kills, disconnects and reloads, or DURATION seconds. See docs/design.md.
soak: build $(VENV)/has-test
	cd tests && $(BIN)/python -m soak $(DURATION)

# Half an hour guided by coverage, or DURATION seconds, shared among the targets or those in ONLY.
# It needs a C++ compiler. test-rust has a seeded run of seconds.
fuzz:
	testing/fuzz/run $(or $(DURATION),1800) $(ONLY)

# A cluster of two nodes, in a network namespace. It needs unshare and ip.
test-ray: build fake-driver $(VENV)/has-test $(VENV)/has-ray
	testing/offline $(BIN)/pytest tests/on_ray

# Installs into clean environments: the wheel and the crates, or also an sdist and a git URL.
test-wheel: build $(VENV)/has-test
	$(BIN)/pytest tests/release -k "wheel or crates"

test-release: build $(VENV)/has-test
	$(BIN)/pytest tests/release

# One wheel under each Python from 3.11 up, or under those in VERSIONS. It needs micromamba.
VERSIONS ?= newest oldest 3.12 3.13 3.14
test-versions: wheel
	cargo build --locked --package tensorferry-sim
	testing/versions "$$(ls -t dist/*.whl | head -1)" $(VERSIONS)

# The arena's tests under emulation. It needs qemu-user, gcc-aarch64-linux-gnu, and
# `rustup target add aarch64-unknown-linux-gnu`. The limit on files keeps arenas small, since qemu
# keeps a record for each page of them.
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := prlimit --fsize=1073741824 qemu-aarch64 -L /usr/aarch64-linux-gnu
test-aarch64:
	cargo test --locked --target aarch64-unknown-linux-gnu --package tensorferry-core --package tensorferry-ipc --lib

lint: check-layers check-licences $(VENV)/has-build $(VENV)/has-lint
	cargo fmt --all --check
	rustfmt --check --edition 2024 benches/rust/src/main.rs
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	cargo clippy --locked --package tensorferry-python --no-default-features -- --deny warnings
	cd plugins/vulkan && cargo fmt --check && cargo clippy --locked --all-targets -- --deny warnings
	RUSTDOCFLAGS="--deny warnings" cargo doc --locked --no-deps --package tensorferry --package tensorferry-abi --package tensorferry-core --package tensorferry-cuda --package tensorferry-ipc
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# The table of layers is in the doc that opens each of these files.
check-layers:
	$(PYTHON) testing/check_layers.py crates/*/src/lib.rs python/tensorferry/__init__.py

CARGO_DENY := $(or $(shell command -v cargo-deny),target/cargo-deny/bin/cargo-deny)
check-licences: $(CARGO_DENY)
	$(CARGO_DENY) --locked check licenses
	$(CARGO_DENY) --locked --manifest-path plugins/vulkan/Cargo.toml check licenses

# The manual as a site, in target/site. It reads the sources, so it needs no build.
docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

# make bench ONLY="handoff rust" runs some of the suites. The steady suite needs strace, and
# the serving suite wrk.
bench: build $(VENV)/has-bench $(VENV)/has-ray
	$(BIN)/python benches/run.py $(ONLY)

build: $(VENV)/has-build
	$(BIN)/maturin develop --locked --release

wheel: $(VENV)/has-build
	$(BIN)/maturin build --locked --release --out dist

# What a release publishes, for glibc 2.28 and later. zig links against that version. Each
# architecture needs `rustup target add`.
ARCHITECTURES ?= x86_64 aarch64
wheels: $(ARCHITECTURES:%=wheel-for-%)

wheel-for-%: $(VENV)/has-release
	PATH="$(BIN):$$PATH" maturin build --locked --release --zig --target $*-unknown-linux-gnu --compatibility manylinux_2_28 --out dist/wheels
	$(BIN)/auditwheel show --json dist/wheels/*_$*.whl | grep -E '"overall_tag": "manylinux_2_(1[0-9]|2[0-8])_'

header:
	WRITE_HEADER=1 cargo test --locked --package tensorferry-abi

clean:
	rm -rf .venv target benches/rust/target dist python/tensorferry/*.so plugins/*/target plugins/*/build

# conda-forge's build takes seconds, and compiling it takes minutes.
target/cargo-deny/bin/cargo-deny:
	micromamba create --quiet --yes --prefix $(CURDIR)/target/cargo-deny --channel conda-forge cargo-deny=0.19 \
		|| cargo install --locked --root target/cargo-deny cargo-deny@^0.19

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	touch $@

$(VENV)/has-%: pyproject.toml $(VENV)/ready
	$(BIN)/pip install --quiet --group $*
	touch $@
