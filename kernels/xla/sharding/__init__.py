"""Private: steps on arrays that are sharded over devices."""
