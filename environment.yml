name: nbkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - matplotlib-base>=3.8
  - numpy>=2
  - pandas>=2.2
  - pytorch>=2.7
  - pyyaml>=6
  - scipy>=1.13
  - tokenizers>=0.21,<1
  - tqdm>=4.66
  # the extras: chat, parquet, zstd
  - transformers>=4.50
  - pyarrow>=16
  - zstandard>=0.22
  # nbkit itself, and the tools that test it
  - pip
  - pip:
      - --editable=.[dev]
