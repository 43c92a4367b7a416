//! Stops the build on other systems early, before a dependency fails with pages of errors.

fn main() {
    let target = |part| std::env::var(format!("CARGO_CFG_TARGET_{part}")).unwrap_or_default();
    if target("OS") != "linux" || !["x86_64", "aarch64"].contains(&target("ARCH").as_str()) {
        println!("cargo::error=shardtune runs only on Linux, on x86-64 or 64-bit Arm.");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
