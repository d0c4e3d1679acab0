"""The dashboard: pages rendered on the server, which a small script keeps current."""
