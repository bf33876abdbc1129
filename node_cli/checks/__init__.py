"""Device rehearsal and the diagnostics, one file each."""
