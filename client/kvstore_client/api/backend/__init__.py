"""The model's side of the server: its flags, its engine, and the threads between them and HTTP."""
