"""Turn what Helm, helmfile, Flux or Argo CD deploys into a project.

Each tool's reader fills the types in `model.py`, and one writer turns those into files and a
report. To follow an import, read `api.py`.
"""
