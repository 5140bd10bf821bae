"""What a SageMaker training container tells a job, and what it expects back."""
