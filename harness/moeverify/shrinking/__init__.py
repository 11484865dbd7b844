"""From a failing case to the smallest that fails alike, and to the fields that matter."""
