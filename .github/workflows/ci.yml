name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test-x86_64:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Make room for three environments with PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      # The last is the default. Megatron-Bridge needs the other.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: .ci/run

  # The trainers and engines judge the bytes on x86-64. This job shows that aarch64 writes the same ones.
  test-aarch64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy
      - run: cargo clippy --locked --workspace --all-targets -- -D warnings
      # Only an optimised build has vectorised kernels.
      - run: cargo test --release --locked
      - run: cargo build --release --locked
      - run: python -m venv .venv && .venv/bin/pip install -r tools/requirements.txt
      - run: >-
          .venv/bin/pytest -q -n auto
          tests/test_quantize.py tests/test_quantize_formats.py tests/test_quantized_sources.py tests/test_golden.py
        env:
          ZOO: ${{ github.workspace }}/target/release/zoo

  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.arch }}
          manylinux: 2_28
          rust-toolchain: ${{ env.RUSTUP_TOOLCHAIN }}
          args: --release --out dist
      - name: Try the wheel
        run: |
          pip install dist/*.whl
          zoo quantize tests/fixtures/quant/hf "$RUNNER_TEMP/fp8" --fp8
          zoo verify tests/fixtures/quant/hf "$RUNNER_TEMP/fp8" --weights-only
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.arch }}
          path: dist/*.whl
          if-no-files-found: error
