name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: bash .ci/run
      - name: Check the cache on Metal, with real 16-bit weights
        if: runner.os == 'macOS' && !cancelled()
        run: .venv/bin/mlx-cache doctor --model HuggingFaceTB/SmolLM2-135M-Instruct
