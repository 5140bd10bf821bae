"""The `SessionRunHook`s of a run, and their parts. The broadcast hook is the cluster's."""
