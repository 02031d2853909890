"""Front ends: thin layers between a session and the libraries that users train with."""
