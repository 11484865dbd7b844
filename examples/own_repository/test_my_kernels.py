import moeverify

test_wgrad = moeverify.as_test("my_kernels.py:wgrad", suite="smoke")
