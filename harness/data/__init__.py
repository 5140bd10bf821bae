"""Input data: finds and checks record files, and reads them in an order that can be resumed."""
