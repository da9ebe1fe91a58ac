"""The shared harness of the server benchmarks: a mock upstream, a bare relay, clients, and process management."""
