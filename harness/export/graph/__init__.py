"""An editable form of GraphDef, and graph rewrites that do not change its outputs."""
