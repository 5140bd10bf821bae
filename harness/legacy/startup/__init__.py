"""The directory that `harness.legacy` puts on PYTHONPATH, so that Python runs its `sitecustomize`.

It must hold no other module, since that could hide one of the same name.
"""
