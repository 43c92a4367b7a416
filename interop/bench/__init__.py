"""The scripts that `cargo xtask bench` runs."""
