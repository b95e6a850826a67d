name: nbkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - anywidget>=0.9.18
  - backports.zstd>=1
  - filelock>=3.13
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - lazy-loader>=0.4
  - matplotlib-base>=3.8
  - numpy>=2
  - packaging>=23
  - pandas>=2.2
  - platformdirs>=4
  - pytorch>=2.7
  - pyyaml>=6
  - scipy>=1.13
  - tokenizers>=0.21,<1
  - tqdm>=4.66
  # the extras: chat, parquet
  - transformers>=4.50
  - pyarrow>=16
  # nbkit itself, fastokens, which conda-forge lacks, and the tools that test it
  - pip
  - pip:
      - --editable=.[dev]
