"""What every layer uses: errors, typed settings, randomness, files and the terminal."""
