"""The HTTP server: the app, its guards in `http`, and the routes of each dialect."""
