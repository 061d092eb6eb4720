import os

# These need servers and a network of their own, which `make test-platforms` provides.
collect_ignore = [] if os.environ.get("HETERO_TEST_NETWORK") else ["real"]
