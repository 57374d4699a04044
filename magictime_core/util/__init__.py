"""What every part shares: safe files, tables, pages, hashes, threads and devices."""
