"""An editable GraphDef, and the rewrites that keep its results."""
