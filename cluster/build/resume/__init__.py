"""What a build saves as it goes, so that the same command can resume it."""
