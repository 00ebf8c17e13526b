"""What every layer uses: errors, settings, results, plug-in registries and devices."""
