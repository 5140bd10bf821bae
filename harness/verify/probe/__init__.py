"""The code that runs inside a user's script, to record its first updates or to replay them.

It is copied, as one zip file, to machines that have only the old TensorFlow. So it runs on Python
3.6 and later, and imports nothing but itself, the standard library, NumPy and TensorFlow.
"""
