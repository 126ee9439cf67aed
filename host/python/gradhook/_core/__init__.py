"""One rank's session with the native engine, which every front end holds."""
