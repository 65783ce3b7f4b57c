name: ampexplore
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.10
  - pytorch>=2.11
  - pandas>=2
  - ipywidgets>=8
  - anywidget>=0.9
  - graphviz
  - python-graphviz>=0.20
  - tqdm>=4.60
  - jupyterlab>=4
  - pip
  - pip:
      - -e .
