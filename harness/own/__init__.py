"""Users' own models, made into bundles that the runner takes."""
