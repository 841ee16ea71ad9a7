"""The types that every layer shares: requests, results, settings, filters and errors."""
