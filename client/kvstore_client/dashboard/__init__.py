"""The page of `kvstore-cli dashboard`, and its server."""
