"""Worker processes on this machine: the fork server, and the sockets and shared memory that reach them."""
