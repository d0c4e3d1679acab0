"""Fetches a TrainJob's dataset or model. The embedded node runs this in place of Kubeflow's initializer images."""
