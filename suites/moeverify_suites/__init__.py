"""What gets run: the suites, the model shapes, and the kernels that test the harness itself."""
