"""`ppmq demo` scans a folder through a daemon that is killed halfway."""
