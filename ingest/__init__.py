"""From messages and files to stored rows: transport, wire format, readers, rates and the store."""
