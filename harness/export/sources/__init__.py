"""Loads what is to be exported: a built-in model, a `.meta` graph, a GraphDef or a SavedModel."""
