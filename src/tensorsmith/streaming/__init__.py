"""Working through views a chunk at a time, on threads and in constant memory."""
