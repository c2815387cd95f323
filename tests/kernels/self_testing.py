def run_self_tests(kernels, shape, device):
    tests = list(kernels.self_tests(shape, device))
    assert tests
    for test in tests:
        test.run()
