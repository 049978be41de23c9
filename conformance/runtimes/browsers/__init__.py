"""Browser hosts, which implement the `Host` protocol in host.py."""
