name: Matrix

on:
  schedule:
    - cron: "0 3 * * 1" # To meet each new torch.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  matrix:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/setup
      # One job, so that every leg tests the same files.
      - run: python3 ci/bootstrap.py -s matrix
      - if: always()
        run: cat build/matrix/results.md >> "$GITHUB_STEP_SUMMARY"

  others:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        session: [installs, aarch64, sanitizers, gpu-rehearsal]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/setup
      - run: python3 ci/bootstrap.py -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
          GRADOPS_CUDA: "on" # Has nox install nvcc.
