"""What the other folders share: running the binary, sampling, and synthetic inputs."""
