"""Runtime hosts: Python, Node and browsers. A `*_worker` module runs in a worker process."""
