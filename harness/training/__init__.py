"""The one runner, train op and set of hooks that every model uses."""
