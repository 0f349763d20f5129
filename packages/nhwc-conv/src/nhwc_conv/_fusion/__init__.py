"""`fuse`: Dynamo captures a model's graphs, and `backend` rewrites their convolutions."""
