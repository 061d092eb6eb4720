"""MLflow: the Block that names a server, and the requests to it.

Only `operations` imports MLflow. It runs in the child process that `Server.call` starts.
"""
