name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: requirements.lock
      - run: .ci/run
        env:
          FEDSIM_TORCH_INDEX: https://download.pytorch.org/whl/cpu # torch without CUDA's gigabytes

  # fedsim has not been run on these systems, so a failure here blocks no change.
  other-systems:
    runs-on: ${{ matrix.system }}
    continue-on-error: true
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12" # Ray has no build for Windows on 3.13
          cache: pip
          cache-dependency-path: requirements.lock
      - run: python start.py
      - run: python start.py test -ra
