"""What every layer uses: errors, files, numbers and seeded order."""
