"""The small MNIST and CIFAR-10 networks of SageMaker's examples."""
