"""MLflow: the Block that names a server, and the requests to it.

Only `operations` imports MLflow, and only the process that `server.Server.call` starts imports that.
"""
