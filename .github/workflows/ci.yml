name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.torch || 'pinned torch' }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.11", run: .ci/run}
          - {os: ubuntu-latest, python: "3.12", run: make test}
          - {os: ubuntu-latest, python: "3.13", run: make test}
          - {os: ubuntu-latest, python: "3.14", run: .ci/run}
          # The oldest torch that pyproject.toml allows, and the newest that there is.
          - {os: ubuntu-latest, python: "3.11", torch: "torch==2.11.*", run: make test}
          - {os: ubuntu-latest, python: "3.14", torch: torch, run: make test}
          - {os: macos-latest, python: "3.14", run: make test} # On Arm.
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: ${{ matrix.run }}

  exhaustive:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: sudo apt-get update && sudo apt-get install --yes clang gcc-aarch64-linux-gnu qemu-user
      - run: make test-exhaustive
