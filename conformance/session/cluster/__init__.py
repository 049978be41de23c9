"""Runs a job's steps on a Dask cluster, whose workers share no file system with the client."""
