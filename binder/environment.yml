# torch comes from conda-forge, because PyPI's is a CUDA build of several gigabytes. postBuild adds the rest.
name: ddp-notebook
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu>=2.6,<3
  - pip
