"""What every layer uses: errors, files, names, numbers and seeded order."""
