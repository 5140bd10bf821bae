name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    env:
      # harness keeps its builds of Horovod in $XDG_CACHE_HOME/harness.
      XDG_CACHE_HOME: /tmp/cache
      PIP_NO_CACHE_DIR: "1"
    steps:
      - name: Make room for TensorFlow and NVIDIA's wheels
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup /opt/ghc

      - uses: actions/checkout@v4
        with:
          # Some tests run the code of earlier releases.
          fetch-depth: 0
          persist-credentials: false

      # TensorFlow 2.15, which .ci/extended tests, has no wheels for a later Python.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # .ci/run installs actionlint with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      # Each wheel's name holds the versions that it was built for, so a stale one is never used.
      - uses: actions/cache@v4
        with:
          path: /tmp/cache/harness
          key: horovod-${{ hashFiles('pyproject.toml', 'harness/cluster/horovod_build/**') }}

      # The scripts install packages and make network namespaces, so they run as root.
      - name: Lint and test
        timeout-minutes: 120
        run: |
          sudo git config --system --add safe.directory "$PWD"
          sudo --preserve-env --set-home env "PATH=$PATH" .ci/run

      - name: Extended tests, and TensorFlow 2.15
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: sudo --preserve-env --set-home env "PATH=$PATH" .ci/extended

      - name: Let the cache action read the builds
        run: sudo chown --recursive "$USER" /tmp/cache
