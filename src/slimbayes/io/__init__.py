"""File readers, saved fits and exports to other libraries."""
