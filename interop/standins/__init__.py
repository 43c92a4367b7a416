"""Local stand-ins for the servers that shardtune talks to."""
