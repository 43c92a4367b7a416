"""Each module here is one check of `cargo xtask interop`."""
