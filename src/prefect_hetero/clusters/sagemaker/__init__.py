"""A cluster on the hosts of a SageMaker job."""
