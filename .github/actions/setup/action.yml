name: Set up
description: What the nox sessions cannot install for themselves

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    # Each CUDA build of torch takes 6 GB.
    - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      shell: bash
